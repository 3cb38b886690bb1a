"""Kernels for every NVIDIA card from Ampere on, in Triton."""
