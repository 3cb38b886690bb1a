"""From stored tensors to the weights that the layers ask for."""
