"""Speculative decoding: something cheap guesses the next tokens, and the model checks them all in one pass."""
