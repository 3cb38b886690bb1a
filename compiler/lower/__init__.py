"""From a network and its weights to the compiled result."""
