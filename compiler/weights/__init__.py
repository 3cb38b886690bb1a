"""Loading: stored tensors are matched to the weights that the layers ask for, and converted."""
