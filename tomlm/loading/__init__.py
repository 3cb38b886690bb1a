"""Turn a model's name into a running engine. No other package calls the compiler to run a model."""
