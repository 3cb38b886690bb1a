"""Fetch a checkpoint from the Hugging Face Hub into its usual cache: only the files that are read, and only once."""

import contextlib
import errno
import glob
import logging
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import constants

from tomlm.core.errors import TomlmError
from tomlm.core.files import member
from tomlm.loading.caches import cache_folder
from tomlm.text.assets import TEXT_FILES, VOCABULARY_FILES

logger = logging.getLogger(__name__)

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_HUB_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_PARALLEL_DOWNLOADS = 4

Tensors = dict[str, tuple[tuple[int, ...], str]]


def is_hub_id(name: str) -> bool:
    """Whether it has the form OWNER/NAME, with or without @REVISION."""
    return bool(_HUB_ID.fullmatch(name)) and ".." not in name


def fetch(hub_id: str, weights: bool = True) -> Path:
    """The folder of a checkpoint."""

    def download(repo: str, revision: str) -> Path:
        folder = _download_small_files(repo, revision)
        if not (folder / "config.json").exists():
            raise TomlmError(
                f"{repo} has no config.json. Name a checkpoint in the transformers format, not GGUF or a LoRA."
            )
        if weights:
            _download_weights(repo, folder)
        return folder

    return _fetch_once(hub_id, download, lambda folder: _has_files(folder, weights))


def fetch_tokenizer(hub_id: str) -> Path:
    """The folder of a repository's tokenizer. It need hold no model."""
    return _fetch_once(hub_id, _download_small_files, _has_tokenizer)


def fetch_outline(hub_id: str) -> tuple[Path, Tensors]:
    """A folder with the config, and each tensor's shape and safetensors dtype, without downloading any weights."""
    import safetensors
    from huggingface_hub import get_safetensors_metadata

    folder = fetch(hub_id, weights=False)
    tensors: Tensors = {}
    if _has_files(folder, weights=True):
        for name in _weight_files(folder):
            with _explained(hub_id), safetensors.safe_open(member(folder, name), "numpy") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 - It is not a dict.
                tensors |= {key: (tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()}
        return folder, tensors
    repo, _ = _split(hub_id)
    with _explained(repo):
        for header in get_safetensors_metadata(repo, revision=folder.name).files_metadata.values():
            tensors |= {key: (tuple(tensor.shape), tensor.dtype) for key, tensor in header.tensors.items()}
    return folder, tensors


def _fetch_once(hub_id: str, download: Callable[[str, str], Path], suffices: Callable[[Path], bool]) -> Path:
    """What was fetched before is found without the network."""
    repo, revision = _split(hub_id)
    cached = _cached_snapshot(repo, revision)
    usable = cached if cached and suffices(cached) else None
    if usable and _fetched_whole(usable):
        return usable
    try:
        with _explained(repo):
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
    """Read from the cache's documented layout, since importing the hub's client takes most of a second."""
    home = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    reference = home / "refs" / revision
    folder = home / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    return folder if folder.is_dir() else None


def _weight_files(folder: Path) -> list[str]:
    """The index decides, since many repositories hold a second copy of the weights under other names."""
    from tomlm.core.formats.safetensors import shard_names

    return shard_names(member(folder, INDEX)) if (folder / INDEX).exists() else [SINGLE_FILE]


def _has_files(folder: Path, weights: bool) -> bool:
    return all(member(folder, name).is_file() for name in ["config.json", *(_weight_files(folder) if weights else [])])


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "merges.txt"))


def _receipt(folder: Path) -> Path:
    """Lists what we fetched. Without it, another program may have filled the snapshot and left out, say, a template."""
    return cache_folder() / "hub" / f"{folder.parent.parent.name}--{folder.name}"


def _fetched_whole(folder: Path) -> bool:
    try:
        return all((folder / name).exists() for name in _receipt(folder).read_text().splitlines())
    except OSError:
        return False


def _download_small_files(repo: str, revision: str) -> Path:
    from huggingface_hub import repo_info, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logger.info("Looking up %s on the hub", repo)
    repo_info(repo, revision=revision)  # With no hub, snapshot_download would pass off a part of a snapshot as whole.
    patterns = ["config.json", INDEX, "*.toml", *TEXT_FILES]
    with disable_progress_bars():
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=patterns))
        if not (folder / "tokenizer.json").exists():
            snapshot_download(repo, revision=folder.name, allow_patterns=[*patterns, *VOCABULARY_FILES])
    found = [name for pattern in (*patterns, *VOCABULARY_FILES) for name in glob.glob(pattern, root_dir=folder)]  # noqa: PTH207
    with contextlib.suppress(OSError):  # The only cost is another look-up next time.
        _receipt(folder).parent.mkdir(parents=True, exist_ok=True)
        _receipt(folder).write_text("\n".join(found))
    return folder


def _download_weights(repo: str, folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    missing = [name for name in _weight_files(folder) if not member(folder, name).is_file()]
    if not missing:
        return
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        files = pool.map(lambda name: hf_hub_download(repo, name, revision=folder.name, dry_run=True), missing)
        size, free = sum(file.file_size or 0 for file in files if file.will_download), shutil.disk_usage(folder).free
        if size > free:
            raise TomlmError(f"{repo} needs {size / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB is free. {_make_space()}")
        logger.info("Downloading %s (%s MB)", repo, f"{size / 1e6:,.0f}")
        list(pool.map(lambda name: hf_hub_download(repo, name, revision=folder.name), missing))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _make_space() -> str:
    return f"Free some space for {constants.HF_HUB_CACHE}, or set HF_HOME to a folder on a larger disk."


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except TomlmError:
        raise
    except Exception as error:  # The client lets through its own errors, its HTTP library's and its downloader's.
        raise TomlmError(_explain(repo, error)) from error


def _explain(repo: str, error: BaseException) -> str:
    from huggingface_hub import errors

    while isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision. Check what follows the @."
    if isinstance(error, errors.RemoteEntryNotFoundError | errors.NotASafetensorsRepoError):
        return (
            f"{repo} lacks {SINGLE_FILE}, or a shard that its index lists. "
            "tomlm reads only safetensors: name a copy of the model in that format."
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return f"'{repo}' is neither a path nor a model on the hub. Check its spelling. If it is private, {log_in}."
    if constants.HF_HUB_OFFLINE:
        return (
            f"The cache lacks files of {repo}, and HF_HUB_OFFLINE is set. Unset it for one run, or name a local folder."
        )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return f"The disk filled up while {repo} was downloading. {_make_space()}"
    if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
        return f"Cannot write to {constants.HF_HUB_CACHE}. Set HF_HOME to a folder of your own."
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"Cannot fetch {repo} from {constants.ENDPOINT}: {cause}. Check the connection, or name a local folder."
