"""The functions that equations may call, a few to a file. To add one, see `terms.py` and `operation.py`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
