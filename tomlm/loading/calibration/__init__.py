"""`--calibrate`: the same compiled model, with int4 weights that were rounded for the inputs that they will meet."""

import dataclasses
import functools
import gc
import hashlib
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.drafter import DRAFTER_PREFIX
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.formats.selection import WHOLE, Selection
from tomlm.core.options import CompileOptions
from tomlm.loading.calibration.rounded_file import RoundedFile
from tomlm.loading.calibration.texts import Texts, own_prompts, pieces_of_file, write_texts
from tomlm.loading.opened import OpenedModel
from tomlm.options import LoadOptions
from tomlm.runtime.engine.checks import check_ids
from tomlm.runtime.execute.placement import Progress
from tomlm.text.assets import TextAssets

VERSION = 1
"""This rises when the same texts would give other weights, so that the two are told apart."""
TEXTS = 32
SHORTEST_TEXT, LONGEST_TEXT = 32, 512
TOKENS_FOR_EACH_INPUT = 4
"""How many tokens the widest matrix should see for each of its inputs."""


def with_calibration(
    opened: OpenedModel, assets: TextAssets, options: LoadOptions, progress: Progress | None
) -> OpenedModel:
    """Bad input is refused now. The work waits until the first of the int4 weights is read."""
    if not options.calibrate:
        return opened
    compiled, report = opened.compiled, progress or (lambda stage, done, total: None)
    manifest = _without_drafter(compiled.manifest)
    names = [name for name, info in manifest.weights.items() if info.encoding == "int4" and name in compiled.unrounded]
    _check_can_calibrate(manifest, names)
    length = _text_length(manifest, names)
    get_texts: Callable[[], Texts]
    if isinstance(options.calibrate, Path):
        texts = pieces_of_file(options.calibrate, assets, TEXTS, length)
        check_ids([id for ids in texts for id in ids], str(options.calibrate), manifest)
        recipe: list[Any] = [texts]
        get_texts = texts.copy
    else:
        if manifest.pooler is not None:
            raise TomlmError("A model that embeds or scores cannot write its own text. Give calibrate a file.")
        vocab = min(assets.tokenizer.size, manifest.vocab_size) if assets.tokenizer else manifest.vocab_size
        prompts, writing = own_prompts(assets.tokenizer, vocab, TEXTS), _options_for_writing(opened, length)
        recipe = [prompts, length, writing.tp, writing.ep]
        get_texts = functools.partial(_own_texts, compiled, writing, prompts, vocab, report)
    digest = hashlib.sha256(json.dumps([VERSION, *recipe]).encode()).hexdigest()

    reader = _CalibratedWeights(compiled, names, get_texts, report)
    calibrated = dataclasses.replace(_identified(compiled, digest), read_weight=reader, unrounded={})
    pooling = opened.compile_pooling  # Its engine borrows these weights.
    return dataclasses.replace(
        opened, compiled=calibrated, compile_pooling=pooling and (lambda: _identified(pooling(), digest))
    )


class _CalibratedWeights:
    """Reads a model's weights. It calibrates once, when it is first asked for one of `names`."""

    def __init__(
        self, compiled: CompiledSpec, names: list[str], get_texts: Callable[[], Texts], progress: Progress
    ) -> None:
        self._compiled, self._names, self._get_texts, self._progress = compiled, names, get_texts, progress
        self._file: RoundedFile | None = None
        self._lock = threading.Lock()

    def __call__(self, name: str, selection: Selection = WHOLE) -> Any:
        if name not in self._names:
            return self._compiled.read_weight(name, selection)
        with self._lock:
            self._file = self._file or self._calibrate()
        return self._file.read(name, selection)

    def _calibrate(self) -> RoundedFile:
        from tomlm.compiler.calibration.calibrator import calibrate

        file, texts = RoundedFile(self._compiled.manifest.weights), self._get_texts()
        gc.collect()  # An engine that wrote the texts holds a whole copy of the model.
        calibrate(self._compiled, self._names, texts, file.add, functools.partial(self._progress, "Calibrating"))
        return file


def _check_can_calibrate(manifest: Manifest, names: list[str]) -> None:
    if jax.process_count() > 1:
        raise TomlmError(
            "calibrate does not work across several hosts, which might round differently. "
            "Calibrate once with `tomlm compile`, and give every host that artifact."
        )
    if manifest.identity.calibration:
        raise TomlmError("This artifact is calibrated already. Leave out calibrate, or give the original checkpoint.")
    if not names:
        raise TomlmError(
            "calibrate has nothing to round, since this model's matrices are packed already. "
            "Leave it out, or give the unquantised checkpoint."
        )


def _text_length(manifest: Manifest, names: list[str]) -> int:
    """An expert sees few of the tokens, so a stack counts as one matrix with all its experts' inputs."""
    shapes = (manifest.weights[name].shape for name in names)
    widest = max(shape[-1] * (shape[0] if len(shape) == 3 else 1) for shape in shapes)
    return min(max(TOKENS_FOR_EACH_INPUT * widest // TEXTS, SHORTEST_TEXT), LONGEST_TEXT, manifest.max_context)


def _options_for_writing(opened: OpenedModel, length: int) -> CompileOptions:
    """Of the user's options, only those that make the model fit here, since any other might change the text."""
    given = opened.options
    options = CompileOptions.parse(max_context=length, max_sequences=TEXTS)
    if given.target and jax.default_backend() == "cpu":
        return options
    if jax.default_backend() != "cpu" and given.tp * given.ep <= jax.device_count():
        options = options.replace(tp=given.tp, ep=given.ep)
    return options.replace(expert_memory=given.expert_memory)


def _own_texts(plain: CompiledSpec, options: CompileOptions, prompts: Texts, vocab: int, progress: Progress) -> Texts:
    """The writer is the model in plain int4, which fits wherever the calibrated one will."""
    from tomlm.compiler.pipeline import relower

    writer = relower(plain.plan, _without_drafter(plain.manifest), plain.read_weight, options)
    return write_texts(writer, prompts, vocab, progress)


def _without_drafter(manifest: Manifest) -> Manifest:
    """A drafter is not calibrated, since it changes only the speed."""
    weights = {name: info for name, info in manifest.weights.items() if not name.startswith(DRAFTER_PREFIX)}
    return manifest.model_copy(update={"drafter": None, "weights": weights})


def _identified(compiled: CompiledSpec, digest: str) -> CompiledSpec:
    identity = compiled.manifest.identity.model_copy(update={"calibration": digest})
    return dataclasses.replace(compiled, manifest=compiled.manifest.model_copy(update={"identity": identity}))
