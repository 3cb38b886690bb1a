"""Flax NNX modules, built from a plan. `network` has the forward pass, and `branches/` each kind of branch."""
