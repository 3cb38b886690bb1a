"""The responses that a later request may retrieve or go on from. They are in memory, and the least used go first."""

import threading
import uuid
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import cachetools
import pydantic
import pydantic_core

from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Json
from tomlm.serve.protocol.responses.body import Item

MAX_RESPONSES = 4096
MAX_BYTES = 256 * 2**20

_ITEMS = pydantic.TypeAdapter(list[Annotated[Item, pydantic.Field(discriminator="type")]])


def new_response_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id. It holds its response's, so that the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class _Kept(NamedTuple):
    """JSON text, whose size is known exactly."""

    response: bytes
    conversation: bytes
    """Every item that led to the response, so that it outlives the responses before it."""


class ResponseStore:
    """Holds at most `max_responses` and `max_bytes`. Any thread may call it."""

    def __init__(self, max_responses: int = MAX_RESPONSES, max_bytes: int = MAX_BYTES) -> None:
        self._max_responses = max_responses
        self._kept = cachetools.LRUCache[str, _Kept](max_bytes, getsizeof=lambda kept: sum(map(len, kept)))
        self._lock = threading.Lock()

    def keep(self, response: Json, conversation: Sequence[Item]) -> bool:
        """Store a finished response, and say whether there was room for it."""
        if not self._kept.maxsize:
            return False
        kept = _Kept(pydantic_core.to_json(response), _ITEMS.dump_json(list(conversation), exclude_none=True))
        if self._kept.getsizeof(kept) > self._kept.maxsize:
            return False
        with self._lock:
            self._kept[response["id"]] = kept
            if len(self._kept) > self._max_responses:
                self._kept.popitem()
        return True

    def retrieve(self, response_id: str) -> Json:
        response: Json = pydantic_core.from_json(self._find(response_id).response)
        return response

    def delete(self, response_id: str) -> Json:
        self._find(response_id)
        with self._lock:
            self._kept.pop(response_id, None)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    def conversation(self, response_id: str) -> list[Item]:
        """The items of a response's input and output, and of those before it."""
        kept = self._find(response_id, param="previous_response_id", code="previous_response_not_found")
        output = pydantic_core.from_json(kept.response)["output"]
        return _ITEMS.validate_python(pydantic_core.from_json(kept.conversation) + output)

    def item(self, id: str) -> Item:
        """An item of a stored response's output."""
        _, _, rest = id.partition("_")
        response_id = f"resp_{rest.partition('_')[0]}"
        with self._lock:
            kept = self._kept.get(response_id)
        output = pydantic_core.from_json(kept.response)["output"] if kept else []
        found = _ITEMS.validate_python([item for item in output if item["id"] == id])
        if not found:
            raise RequestError(f"No stored response has the item {id!r:.80}. Send the item itself.", param="input")
        return found[0]

    def _find(self, response_id: str, param: str | None = None, code: str | None = None) -> _Kept:
        with self._lock:
            kept = self._kept.get(response_id)
        if kept is None:
            raise RequestError(
                f"There is no stored response {response_id!r:.80}. A server keeps only its most recently used, "
                "until it stops, and a batch keeps none. Send the whole conversation as input.",
                param=param,
                status=400 if param else 404,
                code=code,
            )
        return kept
