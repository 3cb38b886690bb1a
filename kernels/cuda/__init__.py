"""NVIDIA GPUs: kernels for Hopper in Pallas Mosaic GPU, and cards to compile for on a machine that has none."""
