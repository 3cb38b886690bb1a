"""The plain XLA kernels: the twins that every faster kernel is tested against."""
