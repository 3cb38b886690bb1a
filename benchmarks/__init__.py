"""The programs that measure the figures in docs/performance/. Run one from the checkout: python -m benchmarks.NAME."""
