"""Kernels for a CPU: calls into the C++ library in src/."""
