"""OpenAI's request bodies in, its responses and chunks out. There is no HTTP here: `serve` and `batch` share it."""

from tomlm.protocol.errors import RequestError, error_body
from tomlm.protocol.service import Service

__all__ = ["RequestError", "Service", "error_body"]
