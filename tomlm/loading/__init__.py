"""From whatever MODEL names to a running engine. Nothing else calls the compiler to run a model."""
