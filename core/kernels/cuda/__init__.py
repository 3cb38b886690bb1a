"""NVIDIA GPUs: kernels for Hopper in Pallas Mosaic GPU, and cards to compile for on a machine that has none."""

MEMORY_FRACTION = 0.92
"""What the CLI lets JAX take. The rest is for the driver, cuBLAS and NCCL."""
