"""Blocks written as equations, in which tensors have named axes and each equation sees one token.

`binder.py` turns a block's text into `Term`s, `closing.py` turns those into the plan's `Graph`, and `module.py` runs
a graph. Every function that an equation may call is in `functions/`.
"""
