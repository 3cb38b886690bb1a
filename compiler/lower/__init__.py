"""Lowering: a network and its weights become a manifest and a function for each program."""
