"""A folder that appears whole or not at all, and whose files are checked when it is opened."""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_text, refuse_placeholder

MANIFEST, PLAN, BUILD, CHECKSUMS = "manifest.json", "plan.json", "build.json", "SHA256SUMS"
COMPILE_AGAIN = "Copy the artifact again, or make it anew with `tomlm compile`."
_LINE = re.compile(r"([0-9a-f]{64})  (.+)")


@contextlib.contextmanager
def writing(destination: Path) -> Iterator[Path]:
    """An empty folder to fill. It takes the destination's place if the block succeeds."""
    destination = destination.resolve()
    _check_replaceable(destination)
    workshop = destination.parent / f".{destination.name}.partial"
    try:
        with _exclusive(workshop, destination):
            draft = workshop / "new"
            draft.mkdir()
            yield draft
            names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
            lines = (f"{digest}  {name}\n" for name, digest in zip(names, _digests(draft, names), strict=True))
            (draft / CHECKSUMS).write_text("".join(lines), encoding="utf-8")
            for path in (*draft.rglob("*"), draft):
                _flush(path)
            if destination.exists():
                _check_replaceable(destination)
                destination.rename(workshop / "old")
            draft.rename(destination)
            _flush(destination.parent)
    except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError.
        code = error.errno if isinstance(error, OSError) else _code_in(str(error))
        if code in (errno.ENOSPC, errno.EDQUOT):
            raise TomlmError(f"The disk filled up while {destination} was written. Free some space.") from None
        if code is None and isinstance(error, ValueError):
            raise
        repair = "Raise `ulimit -f`, or choose another disk." if code == errno.EFBIG else "Choose another folder."
        raise TomlmError(f"Cannot write {destination}: {os.strerror(code) if code else error}. {repair}") from None


def _code_in(message: str) -> int | None:
    """The system's error that a library's message quotes."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.EACCES, errno.EMFILE)
    return next((code for code in codes if os.strerror(code) in message), None)


def verified_files(folder: Path, skip: Collection[str] = ()) -> list[str]:
    """The names of the files, each checked against its hash.

    Of the subfolders in `skip`, only their own lists of hashes are opened.
    """
    expected = {
        name: digest
        for name, digest in _listed(folder).items()
        if name.partition("/")[0] not in skip or name.endswith(f"/{CHECKSUMS}")
    }
    for name in expected:
        if not member(folder, name).is_file():
            raise TomlmError(f"{folder / name} is missing. {COMPILE_AGAIN}")
    for name, digest in zip(expected, _digests(folder, list(expected)), strict=True):
        if digest != expected[name]:
            with (folder / name).open("rb") as file:
                refuse_placeholder(folder / name, file.read(64))
            raise TomlmError(f"{folder / name} was changed or truncated: it does not match its hash. {COMPILE_AGAIN}")
    return list(expected)


def _listed(folder: Path) -> dict[str, str]:
    if not member(folder, CHECKSUMS).is_file():
        raise TomlmError(f"{folder / CHECKSUMS} is missing. {COMPILE_AGAIN}")
    matches = [_LINE.fullmatch(line) for line in read_text(folder / CHECKSUMS).splitlines() if line]
    if not all(matches):
        raise TomlmError(f"{folder / CHECKSUMS} is damaged. {COMPILE_AGAIN}")
    return {match[2]: match[1] for match in matches if match}


def _digests(folder: Path, names: list[str]) -> list[str]:
    def digest(name: str) -> str:
        try:
            with (folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise TomlmError(f"Cannot read {folder / name}: {error.strerror}. Check its permissions.") from None

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, names))


def _check_replaceable(destination: Path) -> None:
    """Only what an earlier run wrote may be deleted."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise TomlmError(f"{destination} is a file. Name a new folder for the artifact.")
    listed = set(_listed(destination)) if (destination / CHECKSUMS).exists() else set()
    names = {CHECKSUMS, *listed} if listed >= {MANIFEST, PLAN, BUILD} else set()  # Many folders have checksums.
    ours = {path for name in map(Path, names) for path in (name, *name.parents)}
    for path in destination.rglob("*"):
        if (name := path.relative_to(destination)) not in ours and path.name != ".DS_Store":
            raise TomlmError(f"{destination} holds {name}, which is not part of an artifact. Name a new folder.")


@contextlib.contextmanager
def _exclusive(workshop: Path, destination: Path) -> Iterator[None]:
    """Hold an empty folder against other processes. What a killed one left there is removed."""
    workshop.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(workshop, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TomlmError(
                f"Another process is writing {destination}. Wait for it, or name another folder."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        try:
            for leftover in ("new", "old"):
                shutil.rmtree(workshop / leftover, ignore_errors=True)
            yield
        finally:
            shutil.rmtree(workshop, ignore_errors=True)
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
