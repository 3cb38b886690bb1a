"""NVIDIA GPUs: kernels in Mosaic and Triton, the driver, and cards to compile for in their absence."""
