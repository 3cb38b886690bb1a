"""Every option that a user can give, each declared once.

The flags and HTTP fields follow from the declarations. So do `keywords.py` and the manual's tables: after changing an
option, run `python -m docs.generate_api`.
"""

from tomlm.options.decide import DecideOptions
from tomlm.options.load import DEFAULT_MODEL, LoadOptions
from tomlm.options.request import RequestOptions

__all__ = ["DEFAULT_MODEL", "DecideOptions", "LoadOptions", "RequestOptions"]
