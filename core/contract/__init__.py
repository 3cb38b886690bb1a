"""The compiled result, which is all that the runtime knows about a model."""
