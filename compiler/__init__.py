"""The compiler turns a spec and a config into a plan, and a plan into JAX functions and their manifest.

Start reading at `pipeline`.
"""
