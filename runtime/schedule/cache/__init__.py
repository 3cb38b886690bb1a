"""Keeps track of who holds which page of the KV cache. The arrays themselves belong to the model runner."""
