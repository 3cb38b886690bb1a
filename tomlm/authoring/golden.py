"""A golden: the recipe for a tiny random checkpoint, and what an outside reference computed from it."""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic
import safetensors.numpy
from jaxtyping import Num

from tomlm.authoring import patterns
from tomlm.authoring.pictures import GoldenImages
from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json

FORMAT = 1
MAX_PARAMETERS = 20_000_000

Tensors = dict[str, Num[np.ndarray, "..."]]


class Normal(NamedTuple):
    """The shape of one tensor, and the normal distribution that it is drawn from."""

    shape: tuple[pydantic.PositiveInt, ...]
    mean: pydantic.FiniteFloat
    scale: pydantic.FiniteFloat


class Indices(NamedTuple):
    """The shape of a table of whole numbers, such as each token's experts. A row holds distinct ones below a limit."""

    shape: tuple[pydantic.PositiveInt, ...]
    limit: Annotated[int, pydantic.Field(strict=True, gt=0, le=2**14)]


class Integers(NamedTuple):
    """The shape and the elements of a tensor of whole numbers that the reference works out, and does not learn."""

    shape: tuple[pydantic.PositiveInt, ...]
    elements: tuple[Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)], ...]


Recipe = Normal | Indices | Integers


class RandomCheckpoint(pydantic.BaseModel):
    """What every golden has. A golden is stored as a few KB of JSON. docs/reference/goldens.md describes each field."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    format: Literal[1]
    reference: str
    config: dict[str, Any]
    tensors: dict[str, Recipe]
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)]
    checksum: str

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read a golden from its JSON file."""
        fields = read_json(Path(path))
        if fields.get("format") != FORMAT:
            raise TomlmError(
                f"{path} is not a golden of format {FORMAT}: its 'format' is {fields.get('format')!r}. "
                "Check that it is the right file, or upgrade tomlm."
            )
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'golden'}: {e['msg']}" for e in error.errors()[:5])
            raise TomlmError(f"{path} is not a valid golden ({faults}). Record it again.") from None

    def write(self, path: str | Path) -> None:
        """Write the JSON file, with a line for each field, config key and tensor pattern so that diffs are readable."""

        def render(value: Any) -> str:
            if not isinstance(value, dict):
                return json.dumps(value, separators=(",", ":"))
            items = [f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
            return "{\n" + ",\n".join(items) + "\n }"

        lines = [
            f' "{field}": {render(value)}' for field, value in self.model_dump(mode="json").items() if value is not None
        ]
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
        except OSError as error:
            raise TomlmError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None

    def write_checkpoint(self, folder: str | Path) -> Path:
        """Write config.json and model.safetensors, exactly as the reference saw them."""
        tensors = draw(self.tensors, self.seed)
        if checksum(tensors) != self.checksum:
            raise TomlmError(
                "The weights drawn from this golden do not match its checksum, so its tensors or seed were edited. "
                "Record it again with `tomlm spec record`."
            )
        return save_checkpoint(Path(folder), self.config, tensors)


class Golden(RandomCheckpoint):
    """The golden of a model that generates: the log-probs of a prompt, and of its greedy continuation."""

    prompt_ids: Annotated[tuple[pydantic.NonNegativeInt, ...], pydantic.Field(min_length=2)]
    prompt_logprobs: tuple[pydantic.FiniteFloat, ...]
    greedy_ids: Annotated[tuple[pydantic.NonNegativeInt, ...], pydantic.Field(min_length=1)]
    greedy_logprobs: tuple[pydantic.FiniteFloat, ...]
    images: GoldenImages | None = None
    """If set, the prompt is a chat about pictures, and `prompt_ids` is what the reference's processor made of it."""

    @pydantic.model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if len(self.prompt_logprobs) != len(self.prompt_ids) - 1 or len(self.greedy_logprobs) != len(self.greedy_ids):
            raise ValueError("every token but the prompt's first needs one log-prob")
        return self

    def write_checkpoint(self, folder: str | Path) -> Path:
        """Write the checkpoint, with its processor's files if the prompt has pictures."""
        checkpoint = super().write_checkpoint(folder)
        if self.images is not None:
            self.images.write_files(checkpoint)
        return checkpoint


class PoolingGolden(RandomCheckpoint):
    """The golden of a model that embeds or scores: a vector, or a classifier's logits, for each of a few inputs."""

    input_ids: Annotated[tuple[tuple[pydantic.NonNegativeInt, ...], ...], pydantic.Field(min_length=1)]
    token_types: tuple[tuple[pydantic.NonNegativeInt, ...], ...]
    pooled: tuple[tuple[pydantic.FiniteFloat, ...], ...]

    @pydantic.model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if len({len(self.input_ids), len(self.token_types), len(self.pooled)}) > 1:
            raise ValueError("every input needs its token types and one result")
        if any(len(types) not in (0, len(ids)) for ids, types in zip(self.input_ids, self.token_types, strict=True)):
            raise ValueError("an input has a type for each token, or none")
        if len(set(map(len, self.pooled))) > 1:
            raise ValueError("the results must be of one width")
        return self


def read_golden(path: str | Path) -> Golden | PoolingGolden:
    """Read a golden of either kind."""
    return PoolingGolden.read(path) if "pooled" in read_json(Path(path)) else Golden.read(path)


def compress(recipes: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """Join the tensors that repeat across layers and experts into one entry, whose key is a pattern."""
    names = defaultdict(list)
    for name, recipe in recipes.items():
        names[recipe].append(name)
    return dict(sorted((pattern, recipe) for recipe, alike in names.items() for pattern in patterns.compress(alike)))


def draw(recipes: Mapping[str, Recipe], seed: int) -> Tensors:
    """Draw each tensor from its own stream of `RandomState`, whose output NumPy promises never to change."""
    tensors, parameters = {}, 0
    for pattern, recipe in recipes.items():
        for name in patterns.expand(pattern):
            parameters += math.prod(recipe.shape)
            if parameters > MAX_PARAMETERS:
                raise TomlmError(f"A golden may have at most {MAX_PARAMETERS:,} parameters. Shrink its config.")
            try:
                tensors[name] = _draw_one(recipe, np.random.RandomState([seed, zlib.crc32(name.encode())]))
            except (ValueError, IndexError):
                raise TomlmError(f"The golden's numbers for {name} do not fill its shape. Record it again.") from None
    return tensors


def _draw_one(recipe: Recipe, random: np.random.RandomState) -> Num[np.ndarray, "..."]:
    if isinstance(recipe, Normal):
        return np.asarray(recipe.mean + recipe.scale * random.standard_normal(recipe.shape), dtype="<f4")
    if isinstance(recipe, Integers):
        return np.array(recipe.elements, "<i8").reshape(recipe.shape)
    rows = [random.choice(recipe.limit, recipe.shape[-1], replace=False) for _ in range(math.prod(recipe.shape[:-1]))]
    return np.array(rows, "<i8").reshape(recipe.shape)


def checksum(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].tobytes())
    return digest.hexdigest()


def save_checkpoint(folder: Path, config: Mapping[str, Any], tensors: Tensors) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
