"""Request bodies in, responses and their events out. There is no HTTP here: `serve` and `batch` share it."""

from tomlm.serve.protocol.errors import RequestError, error_body
from tomlm.serve.protocol.service import Service

__all__ = ["RequestError", "Service", "error_body"]
