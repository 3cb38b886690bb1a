"""GGUF, llama.cpp's file format: metadata, a tokenizer and tensors in one file, or in a few."""
