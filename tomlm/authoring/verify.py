"""Run a checkpoint three ways and compare: cached decoding, one full pass, and transformers."""

import dataclasses
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from tomlm.authoring import pooling
from tomlm.authoring.compare import SMALL_PROGRAMS, TOLERANCE, GoldenMismatch, check_golden
from tomlm.authoring.equations import out_of_reach
from tomlm.authoring.golden import Golden, PoolingGolden
from tomlm.authoring.record import FIRST_ORDINARY_ID, PROMPT_TOKENS, log_softmax
from tomlm.authoring.shrink import lower_thresholds
from tomlm.compiler.layers.stages import equation_prefix, equation_widths, graphs_by_stage
from tomlm.compiler.lower.trace import trace
from tomlm.compiler.output import with_pooler
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.tower import read_processor
from tomlm.core.errors import TomlmError
from tomlm.core.options import CompileOptions
from tomlm.frontend.frontend import Frontend
from tomlm.options import LoadOptions, RequestOptions
from tomlm.runtime.request import MAX_TOP_LOGPROBS

NEW_TOKENS = 32
PROMPT = (
    "The lighthouse keeper wrote the same three things in her log each night: the direction of the wind, the number of "
    "ships that had passed, and whether the lamp had needed more oil. In forty years she missed only one entry, and "
    "the reason, as she later told it, was that"
)

Logprobs = Float[np.ndarray, "tokens _outcomes"]
Say = Callable[[str], None]


def verify_checkpoint(
    folder: Path, options: CompileOptions, say: Say, prompt: str | None = None, tolerance: float | None = None
) -> bool:
    """Report each comparison as it is made, and return whether all pass.

    A model that passes is run once more if it has thresholds, such as a window, that the prompt is too short to test.
    """
    if folder.is_file():
        raise TomlmError(
            f"{folder} is a file, and a spec is verified on a checkpoint's folder. Name the original model."
        )
    source = Source.of(folder)
    bound = bind(find_spec(source.config, options.spec, folder), source.config)
    if with_pooler(bound, source, options.task).plan.pooler:
        limit = pooling.TOLERANCE if tolerance is None else tolerance
        return pooling.verify_pooling(folder, options, say, prompt, limit)
    tolerance = TOLERANCE if tolerance is None else tolerance
    run = CheckpointRun(source, options, prompt)
    if not _compare(run, folder, source.config, say, tolerance):
        return False

    from tomlm.authoring import reference
    from tomlm.authoring.verify_tower import verify_tower

    if run.has_tower and read_processor(source) is None:
        say("The image tower is not run, since the checkpoint has no processor's files.")
    elif run.has_tower and not verify_tower(folder, options, say, tolerance):
        return False
    lowered, changes = lower_thresholds(source.config, reference.resolve(source.config), len(run.ids))
    if changes:
        listed = ", ".join(f"{key} = {value}" for key, value in changes.items())
        say(f"The prompt is too short to test every threshold, so both sides run again with {listed}.")
        run = CheckpointRun(dataclasses.replace(source, config=lowered), options, prompt)
        if not _compare(run, folder, lowered, say, tolerance):
            return False
    for label, length in out_of_reach(run.plan, len(run.ids)).items():
        say(f"Not tested: what {label} does past {length:,} tokens. Give a longer --prompt, or use --tiny.")
    return True


def _compare(run: "CheckpointRun", folder: Path, config: dict[str, Any], say: Say, tolerance: float) -> bool:
    cached = run.against_cache()
    say(f"Cached decoding against one full pass: {cached}.")

    from tomlm.authoring import reference  # First, since it explains a missing torch.
    from tomlm.authoring.divergence import name_equation, run_beside

    model = reference.load(folder, config)
    logits, culprit = run_beside(model, run.ids, run.stages)
    outside = run.against(logits)
    say(f"The full pass against {reference.NAME}: {outside}.")
    if outside.gap <= tolerance and cached.gap <= tolerance:
        say(f"Both agree to within {tolerance:.2g}.")
        return True
    noise = np.abs(run.chosen(logits) - run.chosen(reference.jittered_logits(model, run.ids))).max()
    say(f"The limit is {tolerance:.2g}. For scale, rounding alone moves the reference's log-probs by {noise:.1e}.")
    if outside.gap <= tolerance:
        say("The full pass agrees and cached decoding does not. Unless that is rounding, please report it as a bug.")
    else:
        say(str(culprit))
        graphs, values = run.equations_of(culprit.stage)
        if values and (named := name_equation(model, run.ids, graphs, values)):
            say(named)
    return False


def verify_golden(golden: Golden | PoolingGolden, options: CompileOptions, say: Say) -> bool:
    """Compare with a golden. transformers is needed only to name the sublayer behind a mismatch."""
    try:
        gap, what = check_golden(golden, **options.given()), "log-prob gap" if isinstance(golden, Golden) else "gap"
        say(f"It matches {golden.reference}: the largest {what} is {gap:.1e}.")
    except GoldenMismatch as mismatch:
        say(str(mismatch))
        if golden.reference.startswith("transformers") and importlib.util.find_spec("transformers"):
            with tempfile.TemporaryDirectory() as folder:
                verify_checkpoint(golden.write_checkpoint(folder), options, say)
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How closely two runs over the same tokens agree."""

    gap: float
    """The largest difference in the log-prob of a token of the sequence."""
    kl: float
    """The KL divergence in nats, averaged over positions."""
    same_choice: int
    positions: int

    @classmethod
    def of(cls, expected: Logprobs, actual: Logprobs, gaps: Any) -> "Agreement":
        with np.errstate(invalid="ignore"):  # An impossible outcome adds nothing.
            terms = np.where(np.isneginf(expected), 0, np.exp(expected) * (expected - actual))
        same = int((expected.argmax(-1) == actual.argmax(-1)).sum())
        return cls(float(np.abs(gaps).max()), max(float(terms.sum(-1).mean()), 0.0), same, len(expected))

    def __str__(self) -> str:
        return (
            f"largest log-prob gap {self.gap:.1e}, mean KL {self.kl:.1e}, "
            f"same likeliest token at {self.same_choice} of {self.positions} positions"
        )


class CheckpointRun:
    """Greedy decoding through the engine, and then one uncached pass of the plain XLA kernels over the same tokens."""

    def __init__(self, source: Source, options: CompileOptions, prompt: str | None) -> None:
        options = CompileOptions.parse(**SMALL_PROGRAMS | options.given())
        with Frontend.open(source.folder, LoadOptions.parse(config=source.config, **options.given())) as frontend:
            self.has_tower = frontend.has_image_tower
            prompt_ids = _prompt_ids(frontend, prompt)
            greedy = RequestOptions.parse(
                max_new_tokens=min(NEW_TOKENS, frontend.manifest.max_context - len(prompt_ids)),
                temperature=0,
                repetition_penalty=1.0,
                ignore_eos=True,
                logprobs=True,
                top_logprobs=min(MAX_TOP_LOGPROBS, frontend.manifest.vocab_size),
            )
            (self._completion,) = frontend.complete([frontend.prepare(prompt_ids, greedy)])
        *self.ids, last = prompt_ids + self._completion.token_ids
        self._following = np.arange(len(self.ids)), [*self.ids[1:], last]
        self._compiled = compile_model(source, options)
        self.plan = read_plan(self._compiled.plan)
        self.stages = trace(self._compiled, self.ids)
        self._logprobs = log_softmax(self.stages.pop("logits"))

    def equations_of(self, stage: str) -> tuple[list[Graph], dict[str, np.ndarray]]:
        """The blocks of equations that lead to a stage, and each equation's value in one more pass."""
        plan, prefix = self.plan, equation_prefix(stage)
        graphs, readable = graphs_by_stage(plan).get(stage, []), equation_widths(plan)
        labels = [label for graph in graphs for label, _ in graph.equations if prefix + label in readable]
        values = trace(self._compiled, self.ids, [prefix + label for label in labels]) if labels else {}
        return graphs, {label: values[prefix + label] for label in labels}

    def against_cache(self) -> Agreement:
        """Compare the pass with the engine, which reports only its likeliest tokens: for KL, the rest are one."""
        done = self._completion
        tops = done.top_logprobs or []
        cached = np.array([list(top.values()) for top in tops])
        rows = self._logprobs[-len(tops) :]
        full = np.take_along_axis(rows, np.array([list(top) for top in tops]), -1)
        gaps = self._logprobs[self._following] - [*(done.prompt_logprobs or ()), *(done.token_logprobs or ())]
        agreement = Agreement.of(_with_the_rest(full), _with_the_rest(cached), gaps)
        return dataclasses.replace(agreement, same_choice=int((rows.argmax(-1) == done.token_ids).sum()))

    def chosen(self, logits: Any) -> Float[np.ndarray, " tokens"]:
        """The log-prob of each token that follows."""
        return np.asarray(log_softmax(logits)[self._following])

    def against(self, logits: Any) -> Agreement:
        expected = log_softmax(logits)
        if expected.shape != self._logprobs.shape:
            raise TomlmError(f"The reference has {expected.shape[1]} logits a token, and the spec another model.vocab.")
        return Agreement.of(expected, self._logprobs, (expected - self._logprobs)[self._following])


def _prompt_ids(frontend: Frontend, prompt: str | None) -> list[int]:
    if prompt is not None:
        return list(frontend.tokenizer.encode(prompt))
    if frontend.has_tokenizer:
        ids = frontend.tokenizer.encode(PROMPT)
    else:
        ids = np.random.RandomState(0).randint(FIRST_ORDINARY_ID, frontend.manifest.vocab_size, PROMPT_TOKENS).tolist()
    return list(ids[: frontend.manifest.max_context * 2 // 3])


def _with_the_rest(top: Logprobs) -> Logprobs:
    rest = np.maximum(1 - np.exp(top).sum(-1, keepdims=True), 1e-9)
    return np.concatenate([top, np.log(rest)], -1)
