"""The plan: a model as frozen numbers, layer by layer.

These classes are also the vocabulary of specs. A spec's tables, once their expressions are evaluated, validate straight
into them, and the JSON Schema and the spec reference are generated from their fields and docstrings. The plan of
each kind of branch stands beside its forward pass, in `layers/branches/`.
"""
