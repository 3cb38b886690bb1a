"""Find the first sublayer at which tomlm and transformers part, knowing nothing of how either model is built.

Every tensor that torch computes with the size of the residual stream is kept. A stage of ours is right if it equals
any of them, and the culprit is the stage after the last right one. A stage's equations are then judged alike.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from tomlm.authoring.equations import not_cleared, read_by
from tomlm.authoring.reference import FirstOfEquals, logits_of
from tomlm.compiler.plan.graph import Graph

SKETCH_WIDTH = 32
"""Tensors are kept as random projections this wide, which preserve distances well enough."""
MAX_ERROR = 2e-4

Stream = Float[np.ndarray, "tokens _width"]


@dataclasses.dataclass(frozen=True)
class Divergence:
    """The first stage at which our hidden state is not the reference's."""

    stage: str
    after: str | None
    """The last stage that agrees."""
    error: float | None = None
    """The worst token's error, relative to the nearest tensor of the reference."""
    position: int | None = None
    """The first token that differs."""

    def __str__(self) -> str:
        lines = [f"First divergence: {self.stage}" + (f" ({self.after} agrees)" if self.after else "")]
        if self.error is not None:
            lines.append(f"It is off by up to {self.error:.2%}, from position {self.position} on.")
        if self.position:
            lines.append("Earlier positions agree, so suspect what mixes tokens: position, window or score scale.")
        return "\n".join(lines)


def run_beside(model: Any, ids: list[int], stages: Mapping[str, Stream]) -> tuple[Any, Divergence]:
    """Run the reference. Return its logits, and where to look if they differ from ours."""
    seen: list[np.ndarray] = []
    widths = {stream.shape[1] for stream in stages.values()}
    logits = _watch(model, ids, widths, lambda rows: seen.append(_sketch(rows)))
    return logits, locate(stages, np.stack(seen))


def name_equation(model: Any, ids: list[int], graphs: Sequence[Graph], values: Mapping[str, Stream]) -> str | None:
    """Run the reference again, and say which equation of these blocks is the first that it does not compute.

    Each token's elements are sorted before they are compared, since the reference may order its axes otherwise.
    """
    seen: dict[int, list[np.ndarray]] = {value.shape[1]: [] for value in values.values()}
    _watch(model, ids, set(seen), lambda rows: seen[rows.shape[1]].append(_sketch(np.sort(rows))))
    errors = {
        label: _errors_against_nearest(np.sort(value), np.stack(seen[value.shape[1]]))
        for label, value in values.items()
        if seen[value.shape[1]] and (value != value[0]).any()  # The reference has no token axis on a constant.
    }
    agreeing = {label for label, error in errors.items() if error.max() <= MAX_ERROR}
    suspects = [label for graph in graphs for label in not_cleared(graph, agreeing)]
    if not (differing := [label for label in suspects if label in errors]):
        return None
    first, *later = differing
    sentences = [f"First equation that diverges: {first}, from position {_tokens_right(errors[first])} on."]
    if earlier := suspects[: suspects.index(first)]:
        sentences.append(f"The fault may also be in {', '.join(earlier)}, which could not be compared.")
    if inputs := [label for graph in graphs for label in read_by(graph, first) if label in agreeing]:
        # One that lacks its last step agrees with a value that the reference computes on the way.
        sentences.append(f"If it is written rightly, a last step may be missing from {' or '.join(inputs)}.")
    if later:
        sentences.append(f"If the reference never computes {first}, look at {', '.join(later[:3])}.")
    return " ".join(sentences)


def _watch(model: Any, ids: list[int], widths: set[int], keep: Callable[[Stream], None]) -> Any:
    """Return the reference's logits. Each tensor that it computes with one of these widths a token is kept."""

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **kwargs or {})
            for tensor in result if isinstance(result, tuple) else (result,):
                if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                    is_wanted = tensor.numel() / len(ids) in widths
                    for axis in (axis for axis, size in enumerate(tensor.shape) if is_wanted and size == len(ids)):
                        keep(tensor.detach().movedim(axis, 0).reshape(len(ids), -1).float().numpy())
            return result

    with FirstOfEquals(), Watch():
        return logits_of(model)(ids)


def locate(stages: Mapping[str, Stream], seen: Float[np.ndarray, "tensors tokens sketch"]) -> Divergence:
    labels = list(stages)
    errors = [_errors_against_nearest(stream, seen) for stream in stages.values()]
    agreeing = [index for index, error in enumerate(errors) if error.max() <= MAX_ERROR]
    culprit = agreeing[-1] + 1 if agreeing else 0
    after = labels[culprit - 1] if agreeing else None
    if culprit == len(labels):
        return Divergence("head", after)
    # The reference may never compute the culprit's value. A token that is right in a later stage was right in it too.
    position = max(_tokens_right(error) for error in errors[culprit:])
    return Divergence(labels[culprit], after, float(errors[culprit].max()), position)


def _errors_against_nearest(
    stream: Stream, seen: Float[np.ndarray, "tensors tokens sketch"]
) -> Float[np.ndarray, " tokens"]:
    """Each token's relative error, against the tensor that agrees for longest. A tie goes to the smaller error."""
    ours = _sketch(stream)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.linalg.norm(seen - ours, axis=-1) / np.maximum(np.linalg.norm(ours, axis=-1), 1e-30)
    errors = np.where(np.isnan(errors), np.inf, errors)
    nearest: np.ndarray = min(errors, key=lambda error: (-_tokens_right(error), error.mean()))
    return nearest


def _tokens_right(errors: Float[np.ndarray, " tokens"]) -> int:
    """How many tokens come before the first wrong one."""
    wrong = np.flatnonzero(errors > MAX_ERROR)
    return int(wrong[0]) if wrong.size else len(errors)


def _sketch(stream: Stream) -> Float[np.ndarray, "tokens sketch"]:
    with np.errstate(over="ignore", invalid="ignore"):  # The reference's masks hold the lowest float, or infinity.
        return np.asarray(stream @ _projection(stream.shape[-1]))


@functools.cache
def _projection(width: int) -> Float[np.ndarray, "width sketch"]:
    return np.random.RandomState(0).standard_normal((width, SKETCH_WIDTH)).astype(np.float32)
