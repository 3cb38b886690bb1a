"""A compiled model as a folder. The plan and the weights last; the functions serve one platform and JAX version."""

import functools
import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
from pydantic import PositiveInt, ValidationError

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.record import Record
from tomlm.core.contract.tower import TOWER
from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_json, read_text
from tomlm.runtime.artifact import format1
from tomlm.runtime.artifact.folder import BUILD, CHECKSUMS, COMPILE_AGAIN, MANIFEST, PLAN, verified_files, writing
from tomlm.runtime.artifact.functions import FUNCTIONS, StoredFunctions, write_functions
from tomlm.runtime.artifact.weights import StoredWeights, write_weights
from tomlm.runtime.execute.placement import Progress

logger = logging.getLogger(__name__)

FORMAT = 2

_Record = TypeVar("_Record", bound=Record)


class Build(Record):
    """How an artifact was made."""

    format: Literal[1] = 1
    model_type: str | None
    options: dict[str, str | int | bool]
    """The compile options that were given, less the spec's path."""
    kv_memory: PositiveInt | None = None
    jax: str = jax.__version__


def is_artifact(folder: Path) -> bool:
    """Whether the folder is an artifact, even one that has lost some files."""
    if (folder / "config.json").exists():  # It is a checkpoint, and no program in a checkpoint may run.
        return False
    return sum((folder / name).exists() for name in (MANIFEST, PLAN, BUILD, CHECKSUMS, FUNCTIONS)) >= 3


def write_artifact(
    destination: Path,
    compiled: CompiledSpec,
    build: Build,
    text_files: Mapping[str, Path | str],
    pages: tuple[int, ...] | None,
    progress: Progress,
) -> None:
    """Write a model and its tokenizer's files. With no `pages`, its functions serve a pool of any size."""
    with writing(destination) as folder:
        (folder / MANIFEST).write_text(compiled.manifest.model_dump_json(indent=1), encoding="utf-8")
        (folder / BUILD).write_text(build.model_dump_json(indent=1), encoding="utf-8")
        (folder / PLAN).write_text(compiled.plan, encoding="utf-8")
        for name, file in text_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            if isinstance(file, str):  # The text itself.
                (folder / name).write_text(file, encoding="utf-8")
            else:
                shutil.copyfile(file, folder / name)
        write_weights(folder, compiled, functools.partial(progress, "Writing weights"))
        target = str(build.options["target"]) if "target" in build.options else None
        write_functions(folder, compiled, target, pages, functools.partial(progress, "Exporting functions"))
        if tower := _tower_of(compiled):
            write_artifact(folder / TOWER, tower, build, {}, (), progress)


def _tower_of(compiled: CompiledSpec) -> CompiledSpec | None:
    """A checkpoint whose tower can't be compiled still makes an artifact for text."""
    try:
        return compiled.open_tower() if compiled.open_tower else None
    except TomlmError as error:
        logger.warning("The artifact will read only text. %s", error)
        return None


class Artifact:
    """An opened artifact whose files are checked. If `functions` is false, the exported functions are never read."""

    def __init__(self, folder: Path, functions: bool = True) -> None:
        self.folder = folder
        _refuse_unknown_format(folder)
        self._files = verified_files(folder, skip=[TOWER] if functions else [TOWER, FUNCTIONS])
        self.manifest = self._read_manifest()
        self.build = self._validate(Build, BUILD, read_json(self._listed(BUILD)))
        self.plan = read_text(self._listed(PLAN))
        self._functions = StoredFunctions(folder, self._files, self.manifest)
        self.read_weight = StoredWeights(folder, self._files, self.manifest.weights)

    def tower_folder(self) -> Path:
        """The image tower is an artifact inside this one. Its files are checked only when it is opened."""
        if f"{TOWER}/{CHECKSUMS}" not in self._files:
            raise TomlmError(f"{self.folder} was compiled without its image tower. Use the checkpoint for images.")
        return self.folder / TOWER

    def refuse_added(self, names: Iterable[str]) -> None:
        """Refuse any of these files that is in the folder, and was not when the artifact was made."""
        added = [name for name in names if name not in self._files and (self.folder / name).exists()]
        if added:
            raise TomlmError(
                f"{self.folder / added[0]} was added after the artifact was made, and could change its output. "
                "Remove it. To use other text files, name their folder with --tokenizer."
            )

    def obstacle(self) -> str | None:
        """Why the stored functions can't run in this process, if they can't."""
        if self.build.jax != jax.__version__:
            return f"it was compiled with jax {self.build.jax} and this is {jax.__version__}"
        if not self._functions.is_complete:
            return "some of them are missing"
        return self.manifest.kernels.obstacle()

    def compiled(self) -> CompiledSpec:
        """The model with its stored functions. Ask for `obstacle` first."""
        stored = self._functions
        return CompiledSpec(self.manifest, self.plan, stored.functions(), self.read_weight, stored.fixed_pages())

    def _read_manifest(self) -> Manifest:
        stored = read_json(self._listed(MANIFEST))
        if stored["format"] == 1:
            try:
                stored = format1.upgrade_manifest(stored)
            except (KeyError, TypeError, ValueError):
                raise TomlmError(f"{self.folder / MANIFEST} is not a whole manifest. {COMPILE_AGAIN}") from None
        return self._validate(Manifest, MANIFEST, stored)

    def _listed(self, name: str) -> Path:
        if name not in self._files:
            raise TomlmError(f"{self.folder / CHECKSUMS} does not list {name}. {COMPILE_AGAIN}")
        return self.folder / name

    def _validate(self, kind: type[_Record], name: str, stored: dict[str, Any]) -> _Record:
        try:
            return kind.model_validate(stored)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise TomlmError(f"{self.folder / name}: {place}: {fault['msg']}. {COMPILE_AGAIN}") from None


def _refuse_unknown_format(folder: Path) -> None:
    """This comes before all other checks, since a later format may list its files in another way."""
    if not (folder / MANIFEST).exists():
        return
    stated = read_json(member(folder, MANIFEST)).get("format")
    if stated not in range(1, FORMAT + 1):
        raise TomlmError(
            f"{folder} is in format {stated}, and this tomlm reads formats 1 to {FORMAT}. "
            "Upgrade tomlm, or make the artifact anew with `tomlm compile`."
        )
