"""Flax NNX layers, built from the plan."""
