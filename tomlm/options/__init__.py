"""Every option that a user can give, each declared once.

After changing one, run `make docs`. It rewrites `keywords.py` and the manual's tables, and the flags and HTTP fields
follow by themselves.
"""

from tomlm.options.decide import DecideOptions
from tomlm.options.load import DEFAULT_MODEL, LoadOptions
from tomlm.options.request import RequestOptions

__all__ = ["DEFAULT_MODEL", "DecideOptions", "LoadOptions", "RequestOptions"]
