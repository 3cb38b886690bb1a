"""The compiler turns a spec and a config into a plan, and a plan into `prefill`, `decode` and `head`.

Start reading at `pipeline`.
"""
