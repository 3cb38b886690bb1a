"""The routes under /v1/files and /v1/batches."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from typing import Literal

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from pydantic import ConfigDict, Field
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from tomlm.serve.batches import files
from tomlm.serve.batches.folder import new_id, page
from tomlm.serve.batches.store import BatchStore
from tomlm.serve.batches.worker import BatchWorker
from tomlm.serve.http.request_bodies import Preparation, arriving_within, chunks_within
from tomlm.serve.http.responses import json_response
from tomlm.serve.protocol.bodies import Body
from tomlm.serve.protocol.errors import RequestError

FILES, BATCHES = "/v1/files", "/v1/batches"
UPLOAD_SECONDS = 600
MAX_UPLOADS = 8
_FORM_BYTES = 2**16
"""Room for a form's boundaries and its other fields."""


class _UploadFields(Body):
    model_config = ConfigDict(strict=False)  # A form holds only strings.

    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: int | None = Field(None, alias="expires_after[seconds]", ge=files.MIN_LIFETIME, le=files.MAX_LIFETIME)


class _BatchesQuery(Body):
    model_config = ConfigDict(strict=False, extra="ignore")

    after: str | None = None
    limit: int = Field(20, ge=1, le=100)


class _FilesQuery(_BatchesQuery):
    limit: int = Field(files.MAX_FILES, ge=1, le=files.MAX_FILES)
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


def add_file_routes(app: FastAPI, worker: BatchWorker | None) -> None:
    uploads = asyncio.Semaphore(MAX_UPLOADS)

    @app.post(FILES)
    async def upload(request: Request) -> Response:
        store = _require(worker).store
        if uploads.locked():
            message = f"The server already has its limit of {MAX_UPLOADS} uploads. Try again shortly."
            raise RequestError(message, status=429, code="queue_full")
        async with uploads:
            with _storing():
                form = await _read_form(request)
                try:
                    return json_response((await run_in_threadpool(_keep, store, form)).model_dump())
                finally:
                    await form.close()

    @app.get(FILES)
    def list_files(request: Request) -> Response:
        query, stored = _FilesQuery.parse(dict(request.query_params)), _require(worker).store.live_files()
        matching = [file for file in stored.oldest_first() if query.purpose in (None, file.purpose)]
        return json_response(page(matching, query.after, query.limit, newest_first=query.order == "desc"))

    @app.get(FILES + "/{id}")
    def retrieve_file(id: str) -> Response:
        return json_response(_require(worker).store.live_files()[id].model_dump())

    @app.get(FILES + "/{id}/content")
    def file_content(id: str) -> Response:
        stored = _require(worker).store.live_files()
        return FileResponse(stored.content(stored[id]), media_type="application/octet-stream")

    @app.delete(FILES + "/{id}")
    def delete_file(id: str) -> Response:
        _require(worker).store.delete_file(id)
        return json_response({"id": id, "object": "file", "deleted": True})


def add_batch_routes(app: FastAPI, worker: BatchWorker | None, preparation: Preparation) -> None:
    @app.post(BATCHES)
    async def create_batch(request: Request) -> Response:
        with _storing():
            return json_response((await preparation.run(_require(worker).create, request)).model_dump())

    @app.get(BATCHES)
    def list_batches(request: Request) -> Response:
        query = _BatchesQuery.parse(dict(request.query_params))
        return json_response(page(_require(worker).store.batches.oldest_first(), query.after, query.limit))

    @app.get(BATCHES + "/{id}")
    def retrieve_batch(id: str) -> Response:
        return json_response(_require(worker).store.batches[id].model_dump())

    @app.post(BATCHES + "/{id}/cancel")
    def cancel_batch(id: str) -> Response:
        with _storing():
            return json_response(_require(worker).cancel(id).model_dump())


def _require(worker: BatchWorker | None) -> BatchWorker:
    if worker is None:
        raise RequestError("This server has nowhere to keep files and batches. Start it with --data-dir DIR.")
    return worker


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"The server cannot write to its disk: {error.strerror}.", status=507) from None


async def _read_form(request: Request) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("Send the file as multipart/form-data, with the fields 'file' and 'purpose'.")
    chunks = chunks_within(request, files.MAX_FILE_BYTES + _FORM_BYTES)
    try:
        async with arriving_within(UPLOAD_SECONDS):
            return await MultiPartParser(request.headers, chunks, max_files=1, max_fields=8).parse()
    except (MultiPartException, FormParserError) as error:
        raise RequestError(f"The form cannot be read: {error}") from None


def _keep(store: BatchStore, form: FormData) -> files.StoredFile:
    upload = form.get("file")
    if not isinstance(upload, UploadFile) or not upload.size:
        raise RequestError("The form's 'file' is missing or empty. Send a JSONL file, with a name.", param="file")
    if upload.size > files.MAX_FILE_BYTES:
        message = f"The file is larger than the limit of {files.MAX_FILE_BYTES:,} bytes. Split it."
        raise RequestError(message, param="file", status=413)
    fields = _UploadFields.parse({name: value for name, value in form.items() if name != "file"})
    expiry = files.Expiry(anchor=fields.anchor, seconds=fields.seconds) if fields.seconds else None
    store.live_files().require_room(upload.size)
    file = files.StoredFile(id=new_id("file-"), filename=(upload.filename or "")[:255], purpose=fields.purpose)
    return store.files.add(file, iter(functools.partial(upload.file.read, 2**20), b""), expiry)
