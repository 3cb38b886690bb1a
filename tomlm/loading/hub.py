"""Fetch a checkpoint from the Hugging Face Hub into its usual cache: only the files that are read, and only once."""

import contextlib
import fnmatch
import functools
import io
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from tomlm.core.errors import TomlmError
from tomlm.core.files import FOREIGN_TOKENIZERS, PROCESSOR_FILES, foreign_tokenizer, member, read_json
from tomlm.core.formats.gguf.names import choose_model, models_among, split_parts, tag_of
from tomlm.core.formats.published import SETTINGS_FILES
from tomlm.core.formats.safetensors import (
    CONVERT_PICKLES,
    DTYPES,
    INDEX,
    PICKLES,
    SINGLE,
    SafetensorsStore,
    shard_names,
    weight_files,
)
from tomlm.core.formats.stores import Header
from tomlm.loading.hub_errors import advice_on_space, explained
from tomlm.text.assets import TEXT_FILES, VOCABULARY_FILES

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_GGUF_ID = re.compile(r"(?P<before>[^:]+):(?P<tag>\w[\w./+-]*)(?P<after>@.*)?", re.ASCII)
_CONVERTER = "SFconvertbot"
"""The hub's own account, which proposes a safetensors copy of pickled weights as a pull request."""
_SENTENCE_TRANSFORMERS_FILES = [
    *("modules.json", "sentence_*config.json", "config_sentence_transformers.json", "[0-9]*_*/config.json"),
    *("[0-9]*_Dense/model.safetensors", "[0-9]*_LayerNorm/model.safetensors"),
]
_SMALL_FILES = [
    *("config.json", *SETTINGS_FILES, "*.safetensors.index.json", "*.toml"),
    *TEXT_FILES,
    *PROCESSOR_FILES,
    *_SENTENCE_TRANSFORMERS_FILES,
]
_PARALLEL_DOWNLOADS = 4

Check = Callable[[Path, Collection[str] | None], None]
"""Takes a folder that has no weights yet, and its tensors' names if a shard index lists them. It raises to refuse."""


def is_hub_id(name: str) -> bool:
    """Whether a name has the form OWNER/NAME, with or without @REVISION."""
    return bool(_HUB_ID.fullmatch(name)) and ".." not in name


def split_gguf_id(name: str) -> tuple[str, str] | None:
    """The hub id and the tag in OWNER/NAME:TAG, or None for another form. @REVISION may follow either."""
    found = _GGUF_ID.fullmatch(name)
    hub_id = found["before"] + (found["after"] or "") if found else ""
    return (hub_id, found["tag"]) if found and is_hub_id(hub_id) else None


def fetch(hub_id: str, weights: bool = True, check: Check | None = None) -> Path:
    """Fetch a checkpoint, and give its folder. `check` sees that folder before any weights are downloaded into it."""

    def download(repo: str, revision: str) -> Path:
        folder = _download_small_files(repo, revision)
        listed = _listed_files(repo, folder)
        has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in listed)
        if not has_safetensors and (tags := sorted({tag_of(name) for name in models_among(listed)})):
            raise TomlmError(f"{repo} holds GGUF files. Choose one, as in {repo}:{tags[0]}. It has {', '.join(tags)}.")
        if not (folder / "config.json").exists():
            raise TomlmError(f"{repo} has no config.json. Name a checkpoint in the transformers format, not a LoRA.")
        if weights and not has_safetensors and fnmatch.filter(listed, PICKLES):
            if check:
                check(folder, None)
            return fetch(f"{repo}@{_converted_revision(repo, folder.name)}")
        if weights:
            _download_weights(repo, folder, check)
        return folder

    return _fetch_once(hub_id, download, lambda folder: _has_files(_split(hub_id)[0], folder, weights))


def fetch_gguf(hub_id: str, tag: str, check: Callable[[Mapping[str, Any], str], object]) -> Path:
    """Fetch the GGUF model that a tag names, and give its first file. `check` sees its metadata and name beforehand."""
    repo, revision = _split(hub_id)
    if cached := _cached_snapshot(repo, revision):
        on_disk = [path.relative_to(cached).as_posix() for path in cached.rglob("*")]
        with contextlib.suppress(TomlmError):  # The hub may have what the cache lacks.
            names = split_parts(choose_model([*on_disk, *_listed_files(repo, cached)], tag, repo))
            if all(member(cached, name).is_file() for name in names):
                return cached / names[0]
    with explained(repo):
        logger.info("Looking up %s on the hub", repo)
        huggingface_hub.repo_info(repo, revision=revision)
        with disable_progress_bars():  # This puts the list of files in the cache. Every repository has that one.
            folder = Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=".gitattributes"))
        listed = _listed_files(repo, folder)
        names = split_parts(choose_model(listed, tag, repo))
        if absent := [name for name in names if name not in listed]:
            raise TomlmError(f"{repo} lacks {absent[0]}, one of the model's parts. Choose another quantisation.")
        shown = f"{repo}/{names[0]}"
        check(_remote_metadata(repo, folder.name, names[0], listed[names[0]]), shown)
        folder.mkdir(parents=True, exist_ok=True)
        _download(repo, folder, names)
    return member(folder, names[0])


def _remote_metadata(repo: str, commit: str, name: str, size: int) -> dict[str, Any]:
    """Read a GGUF file's header from the hub, and hang up where it ends."""
    from tomlm.core.formats.gguf.header import MAX_HEADER_BYTES, parse_header

    headers = build_hf_headers() | {"Range": f"bytes=0-{MAX_HEADER_BYTES}"}
    url = huggingface_hub.hf_hub_url(repo, name, revision=commit)
    with huggingface_hub.get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        hf_raise_for_status(response)
        return parse_header(io.BufferedReader(_Chunks(response.iter_bytes())).read, size, f"{repo}/{name}").metadata


class _Chunks(io.RawIOBase):
    """The chunks of a response, as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._chunk.readinto(buffer)) and (chunk := next(self._chunks, None)) is not None:
            self._chunk = io.BytesIO(chunk)
        return count


def _converted_revision(repo: str, commit: str) -> str:
    """The revision in which the hub has converted this commit's pickled weights to safetensors."""
    proposals = huggingface_hub.get_repo_discussions(repo, author=_CONVERTER, discussion_type="pull_request")
    for proposal in proposals:
        if proposal.author == _CONVERTER and (revision := proposal.git_reference):
            parents = huggingface_hub.list_repo_commits(repo, revision=revision)[1:2]
            if [each.commit_id for each in parents] == [commit]:
                logger.warning("%s has only pickled weights. Using the hub's conversion, %s@%s.", repo, repo, revision)
                return revision
    folder = repo.rpartition("/")[2]
    raise TomlmError(
        f"{repo} has its weights only as a pickle, which is never opened, since it can run code. If you trust it, "
        "convert it where torch is installed, and name that folder:\n"
        f"hf download {repo} --revision {commit} --local-dir {folder} && cd {folder} && {CONVERT_PICKLES}"
    )


def fetch_tokenizer(hub_id: str) -> Path:
    """Fetch a tokenizer, and give its folder. Its repository need hold no model."""
    return _fetch_once(hub_id, _download_small_files, _has_tokenizer)


def fetch_headers(hub_id: str) -> Mapping[str, Header]:
    """The shape and dtype of each tensor of a checkpoint. No weights are downloaded."""
    if split_gguf_id(hub_id):
        raise TomlmError(f"{hub_id} is GGUF, whose tensors' names no spec describes. Name the original model.")
    folder = fetch(hub_id, weights=False)
    repo, _ = _split(hub_id)
    if _has_files(repo, folder, weights=True):
        return SafetensorsStore.in_folder(folder).headers
    with explained(repo):
        files = huggingface_hub.get_safetensors_metadata(repo, revision=folder.name).files_metadata.values()
    headers = {}
    for name, tensor in (entry for file in files for entry in file.tensors.items()):
        if tensor.dtype not in DTYPES:
            raise TomlmError(
                f"The tensor '{name}' is stored as {tensor.dtype}, which tomlm cannot read. Use a float checkpoint."
            )
        headers[name] = Header(tuple(tensor.shape), DTYPES[tensor.dtype])
    return headers


def _fetch_once(hub_id: str, download: Callable[[str, str], Path], suffices: Callable[[Path], bool]) -> Path:
    """Download a snapshot, unless the cache has all of it. If the hub fails, one that `suffices` is used as it is."""
    repo, revision = _split(hub_id)
    cached = _cached_snapshot(repo, revision)
    usable = cached if cached and suffices(cached) else None
    if usable and _has_small_files(repo, usable):
        return usable
    try:
        with explained(repo):
            return download(repo, revision)
    except TomlmError as error:
        if usable is None:
            raise
        logger.debug("Using the cached files of %s as they are. %s", repo, error)
        return usable


def _split(hub_id: str) -> tuple[str, str]:
    if not is_hub_id(hub_id):
        raise TomlmError(f"'{hub_id}' is neither a path that exists nor a hub id of the form OWNER/NAME.")
    repo, _, revision = hub_id.partition("@")
    return repo, revision or "main"


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    """The cache's folder for this revision, however few files it holds."""
    try:
        return Path(
            huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
        )
    except (FileNotFoundError, ValueError):
        return None


def _has_small_files(repo: str, folder: Path) -> bool:
    """Whether the snapshot has every small file in the repository's list. Another program may have left some out."""
    try:
        huggingface_hub.get_cached_repo_tree(repo, revision=folder.name)
        _small_files(repo, folder.name, local_files_only=True)
    except (errors.CachedRepoTreeNotFoundError, errors.IncompleteSnapshotError):
        return False
    return True


def _listed_files(repo: str, folder: Path) -> dict[str, int]:
    """The size of each of the repository's files, if the cache has its list."""
    try:
        return {entry.path: entry.size for entry in huggingface_hub.get_cached_repo_tree(repo, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _weight_files(repo: str, folder: Path) -> list[str]:
    """The files of one copy of the weights. Many repositories hold a second copy under other names."""
    listed = _listed_files(repo, folder)
    names = weight_files(folder, lambda name: name in listed or (folder / name).exists())
    others = [name for name in listed if name.endswith(".safetensors") and "/" not in name]
    # Some quantisers give their one file a name of its own. A consolidated one has its tensors under other names.
    is_renamed = names == [SINGLE] and len(others) == 1 and not others[0].startswith("consolidated")
    return others if is_renamed else names


def _has_files(repo: str, folder: Path, weights: bool) -> bool:
    names = ["config.json", *(_weight_files(repo, folder) if weights else [])]
    return all(member(folder, name).is_file() for name in names)


def _has_tokenizer(folder: Path) -> bool:
    names = ("tokenizer.json", "merges.txt", "vocab.txt")
    return any((folder / name).is_file() for name in names) or bool(foreign_tokenizer(folder))


def _download_small_files(repo: str, revision: str) -> Path:
    logger.info("Looking up %s on the hub", repo)
    # With no hub, snapshot_download would pass off a part of a snapshot as whole.
    huggingface_hub.repo_info(repo, revision=revision)
    with disable_progress_bars():
        return _small_files(repo, revision, local_files_only=False)


def _small_files(repo: str, revision: str, local_files_only: bool) -> Path:
    snapshot = functools.partial(huggingface_hub.snapshot_download, repo, local_files_only=local_files_only)
    folder = Path(snapshot(revision=revision, allow_patterns=_SMALL_FILES))
    if not (folder / "tokenizer.json").exists():
        snapshot(revision=folder.name, allow_patterns=[*_SMALL_FILES, *VOCABULARY_FILES, *FOREIGN_TOKENIZERS])
    return folder


def _download_weights(repo: str, folder: Path, check: Check | None) -> None:
    files = _weight_files(repo, folder)
    missing = [name for name in files if not member(folder, name).is_file()]
    if not missing:
        return
    if check:
        check(folder, _indexed_tensors(folder, files))
    _download(repo, folder, missing)


def _indexed_tensors(folder: Path, files: list[str]) -> Collection[str] | None:
    """The names of the tensors in these files, if the folder's shard index describes them."""
    index = member(folder, INDEX)
    if files == [SINGLE] or not index.is_file() or shard_names(index) != files:
        return None
    return list(read_json(index)["weight_map"])


def _download(repo: str, folder: Path, names: list[str]) -> None:
    download, commit = huggingface_hub.hf_hub_download, folder.name
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)  # Not a `with` block, which would make Ctrl-C wait for downloads.
    try:
        files = pool.map(lambda name: download(repo, name, revision=commit, dry_run=True), names)
        size = sum(file.file_size or 0 for file in files if file.will_download)
        free = shutil.disk_usage(folder).free
        if size > free:
            shortage = f"{repo} needs {size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB is free."
            raise TomlmError(f"{shortage} {advice_on_space()}")
        logger.info("Downloading %s (%s MB)", repo, f"{size / 1e6:,.0f}")
        list(pool.map(lambda name: download(repo, name, revision=commit), names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
