"""NVIDIA GPUs: kernels in Mosaic and Triton, their check on first use, and cards to compile for in their absence."""
