"""The one path that every request takes, between a user's text and the engine's tokens."""

from tomlm.frontend.frontend import Frontend, Tools
from tomlm.frontend.prompts import ContextLengthError

__all__ = ["ContextLengthError", "Frontend", "Tools"]
