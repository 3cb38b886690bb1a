"""The check on first use: trials that a GPU must pass, and a safe way to run them."""
