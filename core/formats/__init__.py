"""How weights are encoded in memory, and stored in files."""
