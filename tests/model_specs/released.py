"""Compare the shipped specs with their released text, and keep the table of released digests.

After rewording a shipped spec or a part, run `python -m tests.model_specs.released`. Each spec that still means what it
did keeps its released digest, so that batch jobs begun under it resume. Any other gets a new one.
"""

import ast
import dataclasses
import hashlib
import tarfile
import tempfile
from pathlib import Path

from tomlm.compiler.spec.digest import RELEASED_DIGESTS, RELEASED_WRAPPERS, released_digests, released_wrappers
from tomlm.compiler.spec.document import Document, Entry
from tomlm.compiler.spec.file import SpecFile
from tomlm.compiler.spec.problems import Origin
from tomlm.compiler.spec.reader import read_spec, shipped_specs
from tomlm.compiler.spec.vocabulary import is_expression
from tomlm.core.expressions import parse

ARCHIVE = Path(__file__).parents[1] / "release" / "format1.tar.xz"
HEADER = """\
# For each spec that was reworded since its release and means the same: its text's digest, and its released digest.
# Written by `python -m tests.model_specs.released`.
"""
WRAPPERS_HEADER = """\
# For each wrapper that was reworded since its release and means the same for text: its hash, and its released text.
# Written by `python -m tests.model_specs.released`.
"""
# What the wrappers have gained for their towers. None of it changes what they compute from text.
FOR_IMAGES = {("position", "axes"), ("attention", "mask"), ("model", "image_layers"), ("model", "placeholder_id")}
INERT_FOR_IMAGES = {"perceiver_config", "pixel_shuffle_factor", "qk_layer_norms", "use_resampler"}
# What a setting was before it told MLX's checkpoints apart. The release knew none of MLX's names for these models'
# tensors, quantised or not, so nothing that it ran differs.
BEFORE_MLX = {"='plain' if from_mlx else 'one_plus'": "one_plus"}
# Pieces of released expressions, and what stands for them now. A test evaluates each both ways.
REWORDED = {
    "['sliding_attention'] * (sliding_window_pattern - 1) + ['full_attention']": (
        "cycle(sliding_window_pattern, 'sliding_attention', 'full_attention')"
    ),
    "['sliding_attention'] * 3 + ['full_attention']": "cycle(4, 'sliding_attention', 'full_attention')",
    "['sliding_attention'] * 5 + ['full_attention']": "cycle(6, 'sliding_attention', 'full_attention')",
    "[1] * (no_rope_layer_interval - 1) + [0]": "cycle(no_rope_layer_interval, 1, 0)",
    "(layer + 1) % decoder_sparse_step == 0": "every(decoder_sparse_step, layer)",
    "(layer + 1) % full_attention_interval == 0": "every(full_attention_interval, layer)",
    "(layer + 1) % moe_layer_interval == 0": "every(moe_layer_interval, layer)",
    "(layer + 1) % period == 0": "every(period, layer)",
    "'sliding_attention' if i and (i + 1) % 6 else 'full_attention'": (
        "'full_attention' if i == 0 or every(6, i) else 'sliding_attention'"
    ),
    "'sliding_attention' if layer else 'conv'": "'conv' if layer == 0 else 'sliding_attention'",
    "['sliding_attention' if use_sliding_window and not on else 'full_attention' for on in no_rope_layers]": (
        "['sliding_attention' if use_sliding_window and not rotates else 'full_attention'"
        " for rotates in no_rope_layers]"
    ),
    "ceil(int(block_ffn_dim_multiplier * two_thirds) / block_multiple_of) * block_multiple_of": (
        "round_up(int(block_ffn_dim_multiplier * two_thirds), block_multiple_of)"
    ),
    "attention_k_eq_v and num_global_key_value_heads or num_key_value_heads": (
        "num_global_key_value_heads if attention_k_eq_v and num_global_key_value_heads else num_key_value_heads"
    ),
    "rms_norm_eps or layer_norm_eps": "rms_norm_eps if rms_norm_eps else layer_norm_eps",
}
# These remainders served as conditions, and are now true or false.
REWORDED_CONDITIONS = {
    "(layer + 1) % no_rope_layer_interval": "not every(no_rope_layer_interval, layer)",
    "place % period": "place % period != 0",
}


def read_released(folder):
    """Return each released spec by name. Their files are unpacked into `folder`."""
    with tarfile.open(ARCHIVE) as archive:
        members = [each for each in archive if each.isfile() and Path(each.name).parent.name == "model_specs"]
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
        archive.extractall(folder, members)

    def read(name):
        file = SpecFile(Document(folder / "model_specs" / f"{name}.toml"), [])
        parent = read(file.extends()) if file.extends() else None
        digest = hashlib.sha256(((parent.digest if parent else "") + file.document.text).encode()).hexdigest()
        return dataclasses.replace(file.over(parent), digest=digest)

    return {name: read(name) for name in sorted(Path(each.name).stem for each in members)}


def meaning(spec, *, reword=False):
    """Return all that a spec gives a checkpoint or a child spec, without the places where that is written."""

    def plain(value):
        if isinstance(value, Entry):
            return written(value.value)
        if dataclasses.is_dataclass(value):
            return {name: plain(item) for name, item in vars(value).items() if not isinstance(item, Origin)}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, tuple) else repr(value)

    def written(value):
        if isinstance(value, list):
            return [written(item) for item in value]
        if not is_expression(value):
            return repr(value)
        if value in BEFORE_MLX:
            return repr(BEFORE_MLX[value])
        tree = ast.parse(ast.unparse(parse(value[1:])))  # A copy, since `parse` keeps its trees.
        return "=" + ast.unparse(Reword().visit(tree) if reword else tree)

    if spec.towers:
        spec = dataclasses.replace(spec, inert=tuple(set(spec.inert) - INERT_FOR_IMAGES))
        spec = dataclasses.replace(spec, settings={k: v for k, v in spec.settings.items() if k not in FOR_IMAGES})
    fields = ("model_types", "wraps", "config", "lets", "refusals", "settings", "rules", "weights")
    return {name: plain(getattr(spec, name)) for name in fields} | {"inert": set(spec.inert)}


class Reword(ast.NodeTransformer):
    PIECES = {ast.dump(parse(old)): parse(new) for old, new in (REWORDED | REWORDED_CONDITIONS).items()}  # noqa: RUF012

    def visit(self, node):
        return self.PIECES.get(ast.dump(node)) or self.generic_visit(node)


def write_table(released):
    table, rows = released_digests(), {}
    table.clear()
    wrappers = released_wrappers()
    wrappers.clear()
    # A spec's digest follows from its parent's, so parents come first.
    for name in sorted(released, key=lambda name: len(read_spec(shipped_specs()[name]).chain)):
        old, new = released[name], read_spec(shipped_specs()[name])
        means_the_same, text, old_text = (
            meaning(new) == meaning(old, reword=True),
            new.path.read_text(),
            old.path.read_text(),
        )
        if means_the_same and old.wraps and text != old_text:
            wrappers[hashlib.sha256(text.encode()).hexdigest()] = old_text
            new = read_spec(new.path)
        if not means_the_same:
            print(f"{name} has changed its meaning, so jobs that the release began under it will not resume.")
        elif new.digest != old.digest:
            table[new.digest] = old.digest
            rows[name] = f'{new.digest} = "{old.digest}"  # {name}\n'
    RELEASED_DIGESTS.write_text(HEADER + "".join(rows[name] for name in sorted(rows)))
    texts = (f"\n{present} = '''\n{text}'''\n" for present, text in sorted(wrappers.items(), key=lambda row: row[1]))
    RELEASED_WRAPPERS.write_text(WRAPPERS_HEADER + "".join(texts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_table(read_released(Path(scratch)))
