"""Attention in three steps that a spec can arrange: write rows to pages, select keys, and read them."""
