"""A compiled model as a folder. The plan and the weights last; the functions serve one platform and JAX version."""

import functools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, TypeVar

import jax
from pydantic import PositiveInt, ValidationError

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest, Record
from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_json, read_text
from tomlm.runtime.artifact.folder import BUILD, CHECKSUMS, COMPILE_AGAIN, MANIFEST, PLAN, verified_files, writing
from tomlm.runtime.artifact.functions import FUNCTIONS, StoredFunctions, write_functions
from tomlm.runtime.artifact.weights import StoredWeights, write_weights
from tomlm.runtime.execute.placement import Progress
from tomlm.text.assets import TEXT_FILES, VOCABULARY_FILES

FORMAT = 1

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
    """True also of one that has lost some files. What has a config is a checkpoint, and no program in it may run."""
    if (folder / "config.json").exists():
        return False
    return sum((folder / name).exists() for name in (MANIFEST, PLAN, BUILD, CHECKSUMS, FUNCTIONS)) >= 3


def write_artifact(
    destination: Path,
    compiled: CompiledSpec,
    build: Build,
    text_files: Mapping[str, Path],
    pages: tuple[int, ...] | None,
    progress: Progress,
) -> None:
    """With no `pages`, the functions serve a pool of any size."""
    with writing(destination) as folder:
        (folder / MANIFEST).write_text(compiled.manifest.model_dump_json(indent=1), encoding="utf-8")
        (folder / BUILD).write_text(build.model_dump_json(indent=1), encoding="utf-8")
        (folder / PLAN).write_text(compiled.plan, encoding="utf-8")
        for name, path in text_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        write_weights(folder, compiled, functools.partial(progress, "Writing weights"))
        target = str(build.options["target"]) if "target" in build.options else None
        write_functions(folder, compiled, target, pages, functools.partial(progress, "Exporting functions"))


class Artifact:
    """An opened artifact, its files checked. Without `functions`, their files are never read."""

    def __init__(self, folder: Path, functions: bool = True) -> None:
        self.folder = folder
        if (folder / MANIFEST).exists() and (stated := read_json(member(folder, MANIFEST)).get("format")) != FORMAT:
            raise TomlmError(
                f"{folder} is in format {stated}, and this tomlm reads format {FORMAT}. "
                "Upgrade tomlm, or make the artifact anew with `tomlm compile`."
            )
        self._files = verified_files(folder, skip=None if functions else FUNCTIONS)
        for name in (*TEXT_FILES, *VOCABULARY_FILES):
            if name not in self._files and (folder / name).exists():
                raise TomlmError(
                    f"{folder / name} was added after the artifact was made, and could change its output. "
                    "Remove it. To use other text files, name their folder with --tokenizer."
                )
        self.manifest = self._record(Manifest, MANIFEST)
        self.build = self._record(Build, BUILD)
        self.plan = self._text(PLAN)
        self.read_weight = StoredWeights(folder, self._files, self.manifest.weights)

    def obstacle(self) -> str | None:
        """Why the stored functions can't run in this process, if they can't."""
        kernels = self.manifest.kernels
        here = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
        if kernels.platform != here:
            return f"it was compiled for {kernels.platform} and this is {here}"
        if self.build.jax != jax.__version__:
            return f"it was compiled with jax {self.build.jax} and this is {jax.__version__}"
        if kernels.restore() is None:
            return f"it was compiled for version {kernels.version} of the {kernels.name} kernels, which can't run here"
        return None

    def compiled(self, lowered_again: Callable[[], CompiledSpec]) -> CompiledSpec:
        """`lowered_again` is called only if the functions meet a pool that they were not exported for."""
        stored = StoredFunctions(self.folder, self._files, functools.cache(lowered_again))
        return CompiledSpec(self.manifest, self.plan, stored.prefill, stored.decode, stored.head, self.read_weight)

    def _text(self, name: str) -> str:
        if name not in self._files:
            raise TomlmError(f"{self.folder / CHECKSUMS} does not list {name}. {COMPILE_AGAIN}")
        return read_text(self.folder / name)

    def _record(self, kind: type[_Record], name: str) -> _Record:
        try:
            return kind.model_validate_json(self._text(name))
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise TomlmError(f"{self.folder / name}: {place}: {fault['msg']}. {COMPILE_AGAIN}") from None
