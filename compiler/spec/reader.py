"""Read a spec: first the spec that it extends, then the parts that it uses, and last its own file."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

from tomlm.compiler.spec import vocabulary
from tomlm.compiler.spec.document import Document
from tomlm.compiler.spec.file import SpecFile
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.core.errors import did_you_mean
from tomlm.core.files import member

FORMAT = 1
MAX_EXTENDS = 16
MAX_PARTS = 32
SHIPPED = Path(__file__).parents[2] / "model_specs"
TARGET = "target"
_NOT_IN_A_PART = ("extends", "use", "model_types", "wraps")


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def shipped_parts() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("parts/*.toml"))}


def shipped_towers() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("towers/*.toml"))}


def shipped_drafters() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("drafters/*.toml"))}


def read_spec(path: Path, *, parent: Path | None = None, within: Path | None = None, is_tower: bool = False) -> Spec:
    """Read a spec, or raise `SpecError` with all of its problems.

    `parent` stands in for the spec that this one extends. A spec from a stranger may name only shipped files and
    files in the folder `within`. A tower's spec extends other towers' specs.
    """
    spec, problems = read_with_problems(path, parent=parent, within=within, is_tower=is_tower)
    if problems:
        raise SpecError(problems)
    return spec


def read_with_problems(
    path: Path, *, parent: Path | None = None, within: Path | None = None, is_tower: bool = False
) -> tuple[Spec, list[Problem]]:
    """Return as much of the spec as can be read, and what is wrong with the rest."""
    reader = _ChainReader(within, is_tower)
    spec = reader.read(path, parent, MAX_EXTENDS)
    return spec, [*reader.problems, *vocabulary.check(spec)]


def read_drafter(path: Path, *, within: Path | None = None, target: Spec | None = None) -> Spec:
    """Read a drafter's spec. It may extend a model's, another drafter's, or with `extends = "target"` this `target`."""
    reader = _ChainReader(within, is_drafter=True, target=target)
    spec = reader.read(path, None, MAX_EXTENDS)
    if problems := [*reader.problems, *vocabulary.check(spec)]:
        raise SpecError(problems)
    return spec


@functools.cache
def published_names(name: str) -> Spec:
    """The names that another library gives to the weights of any model, from `published/NAME.toml`."""
    return SpecFile(Document(SHIPPED / "published" / f"{name}.toml"), []).over(None)


def with_part(spec: Spec, name: str) -> Spec:
    """Return the spec with a shipped part merged over it."""
    return _ChainReader(within=None).merge_part(spec, shipped_parts()[name])


@dataclasses.dataclass
class _ChainReader:
    """Follows `extends` and `use` from file to file."""

    within: Path | None
    is_tower: bool = False
    is_drafter: bool = False
    target: Spec | None = None
    problems: list[Problem] = dataclasses.field(default_factory=list)

    def read(self, path: Path, parent: Path | None, extends_left: int) -> Spec:
        file = self._open(path)
        extends = file.extends()
        if extends is None:
            if "format" not in file.data:
                file.report(("format",), f"expected {FORMAT}. Start the spec with `format = {FORMAT}`.")
            base = None
        else:
            base = self._read_parent(file, extends, parent, extends_left)
        parts = file.parts()
        for name in parts:
            base = self._use(file, name, base)
        return dataclasses.replace(file.over(base), extends=extends, parts=parts)

    def merge_part(self, base: Spec | None, path: Path) -> Spec:
        """Merge a part over `base`, unless `base` has it already: a second time would undo what was changed since."""
        if base is not None and path.resolve() in {each.resolve() for each in base.part_files}:
            return base
        file = self._open(path)
        for heading in _NOT_IN_A_PART:
            if heading in file.data:
                file.report((heading,), f"a part cannot have `{heading}`. Move it to the spec that uses the part.")
        return dataclasses.replace(file.over(base), is_part=True)

    def _open(self, path: Path) -> SpecFile:
        file = SpecFile(Document(path), self.problems)
        if file.data.get("format", FORMAT) != FORMAT:
            file.report(("format",), f"expected {FORMAT}. A newer tomlm may read it.")
        return file

    def _read_parent(self, file: SpecFile, name: str, stand_in: Path | None, extends_left: int) -> Spec:
        if self.is_drafter and name == TARGET:
            if self.target is None:
                raise file.fatal(
                    ("extends",), "only layers in a model's own checkpoint can extend their target's spec."
                )
            return self.target
        shipped = shipped_towers() if self.is_tower else shipped_specs()
        path = self._locate(name, file, shipped | shipped_drafters() if self.is_drafter else shipped)
        if extends_left == 0:
            raise file.fatal(("extends",), f"specs extend each other more than {MAX_EXTENDS} deep, or in a circle.")
        if path is None and self.is_tower:
            raise file.fatal(
                ("extends",), f"there is no tower '{name}'. Give a .toml, or one of {', '.join(shipped_towers())}."
            )
        if path is None:
            raise file.fatal(("extends",), f"there is no spec '{name}'.{_repair_for_extends(name)}")
        return self.read(stand_in or path, None, extends_left - 1)

    def _use(self, file: SpecFile, name: str, base: Spec | None) -> Spec:
        path = self._locate(name, file, shipped_parts())
        if path is None:
            raise file.fatal(("use",), f"there is no part '{name}'.{_repair_for_use(name)}")
        merged = self.merge_part(base, path)
        if len(merged.part_files) > MAX_PARTS:
            raise file.fatal(("use",), f"a spec and its ancestors may use {MAX_PARTS} parts in all. Join some of them.")
        return merged

    def _locate(self, name: str, file: SpecFile, shipped: Mapping[str, Path]) -> Path | None:
        """Find what `file` names: a path from its own folder if the name ends in .toml, and else a shipped file."""
        if not name.endswith(".toml"):
            return shipped.get(name)
        folder = file.document.path.parent
        path = member(self.within, str(folder.absolute() / name)) if self.within else folder / name
        return path if "\0" not in name and path.is_file() else None


def _repair_for_extends(name: str) -> str:
    if name in (TARGET, *shipped_drafters()):
        return " Only a drafter extends that, and a drafter is read and checked with its target: give it as --draft."
    if name in shipped_parts():
        return f' It is a part: write use = ["{name}"].'
    return did_you_mean(name, shipped_specs()) or " Give a name from `tomlm spec list`, or a path to a .toml."


def _repair_for_use(name: str) -> str:
    if name in shipped_specs():
        return f' It is a whole spec: write extends = "{name}".'
    return did_you_mean(name, shipped_parts()) or " Give a name from `tomlm spec list --parts`, or a path to a .toml."
