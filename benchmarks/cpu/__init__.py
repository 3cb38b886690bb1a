"""tomlm against llama.cpp and transformers on a CPU. Run `python -m benchmarks.cpu --help`."""
