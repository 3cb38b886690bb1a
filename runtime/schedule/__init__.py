"""Decides which tokens run next, and in which pages. This is plain Python, with no JAX."""
