"""Decides which tokens run next, and in which pages. It uses no JAX, so it can be tested with no model."""
