"""The one path that every request takes, between a user's text and the engine's tokens."""

from tomlm.frontend.context import ContextLengthError
from tomlm.frontend.frontend import Frontend

__all__ = ["ContextLengthError", "Frontend"]
