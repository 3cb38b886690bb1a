"""An LLM inference engine in JAX in which a model is a TOML file. Start with `tomlm.load`."""

import lazy_loader

# The stub beside this file lists the names. Each is imported on first use, so that `tomlm --help` doesn't wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
