"""The shipped specs and parts, described for people: what each is made of, and what each part does."""

from collections.abc import Iterator
from pathlib import Path

from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.reader import read_spec, shipped_parts, shipped_specs

NAME_WIDTH = 24


def spec_lines() -> Iterator[str]:
    """Yield the lines of `tomlm spec list`."""
    for name, path in shipped_specs().items():
        spec = read_spec(path)
        notes = []
        if spec.extends:
            notes.append(f"{'wraps' if spec.wraps else 'extends'} {spec.extends}")
        if spec.parts:
            notes.append(f"uses {', '.join(spec.parts)}")
        if spec.model_types != (name,):
            notes.append(f"serves {', '.join(spec.model_types) or 'no model_type of its own'}")
        yield f"{name:{NAME_WIDTH}}{'; '.join(notes)}".rstrip()


def part_lines() -> Iterator[str]:
    """Yield the lines of `tomlm spec list --parts`."""
    for name, path in shipped_parts().items():
        yield f"{name:{NAME_WIDTH}}{describe_part(path)}"


def describe_part(path: Path) -> str:
    """Return the comment on a shipped part's first line."""
    return path.read_text("utf-8").partition("\n")[0].removeprefix("# ")


def merged_files(spec: Spec) -> list[tuple[str, str]]:
    """List every file of a spec in the order of merging, each as "spec" or "part" and its path."""
    return [("part" if link.is_part else "spec", str(link.path)) for link in spec.chain]
