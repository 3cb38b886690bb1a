"""Decide what a checkpoint does with a text: generate, embed or score it. For the last two, plan its pooler."""

import dataclasses
import functools
from typing import Any

from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.output import (
    ClassifierHead,
    DenseStep,
    NormStep,
    OutputSettings,
    Pooler,
    PoolerStep,
    Pooling,
    TokenScoreStep,
    UnitLengthStep,
    width_after,
)
from tomlm.compiler.sentence_files import SentenceModules, read_modules, read_text_settings
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import Bound
from tomlm.compiler.spec.lookup import architectures, why_no_text
from tomlm.compiler.spec.model import StoredName, WeightMap
from tomlm.compiler.spec.problems import Origin
from tomlm.core.contract.pooling import ChatInput, PoolerInfo, ScoreActivation
from tomlm.core.errors import TomlmError
from tomlm.core.files import member, read_json
from tomlm.core.formats.joined import JoinedStore
from tomlm.core.formats.safetensors import SINGLE, SafetensorsStore
from tomlm.core.formats.stores import Store
from tomlm.core.options import Task

MAX_LABELS = 2**20
_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}


def with_pooler(bound: Bound, source: Source, task: Task | None = None) -> Bound:
    """The bound spec with a pooler and the names of its weights, unless the checkpoint generates."""
    choice = _OutputChoice(source, bound.scope.config, bound.plan, bound.output, task)
    pooler = choice.pooler()
    if pooler is None:
        return bound
    bound = bound.with_weight_map(choice.weight_map(bound.scope.spec.weights))
    return dataclasses.replace(bound, plan=bound.plan.model_copy(update={"pooler": pooler}))


def could_generate(bound: Bound, source: Source) -> bool:
    """Whether the spec and the config are those of a causal language model, whatever else it was trained for."""
    return not _never_generates(bound.plan, bound.output) and not why_no_text(source.config)


def with_pooler_weights(store: Store, bound: Bound, source: Source) -> Store:
    """The checkpoint's tensors, and those that sentence-transformers keeps in a folder for each module."""
    steps = bound.plan.pooler.steps if bound.plan.pooler else ()
    if source.folder is None or not any(isinstance(step, DenseStep | NormStep) for step in steps):
        return store
    modules, stores = read_modules(source.folder), {"": store}
    for role, folder in modules.folders.items() if modules else ():
        if role in bound.scope.spec.weights.names:
            stores[f"{folder}."] = SafetensorsStore([member(source.folder, f"{folder}/{SINGLE}")])
    return JoinedStore(stores)


@dataclasses.dataclass(frozen=True)
class _OutputChoice:
    """Everything that decides what a model outputs. `settings` is None if the spec has no `[output]` table."""

    source: Source
    decoder_config: dict[str, Any]
    plan: Plan
    settings: OutputSettings | None
    task: Task | None

    def pooler(self) -> Pooler | None:
        """The pooler, or None for a model that generates."""
        if self.task == "generate":
            if reason := "it has no LM head" if self._never_generates else why_no_text(self.source.config):
                raise TomlmError(f"This checkpoint cannot generate text: {reason}. Leave out task.")
            return None
        modules = self._modules
        if modules and not modules.is_classifier:
            return self._pooler(modules.poolings, modules.steps, modules.gives_scores)
        if self.task != "embed" and (modules or self._has_head("ForSequenceClassification")):
            return self._classifier((self.settings or OutputSettings()).classifier)
        if self.task == "rerank" and not self._never_generates:
            return self._pooler(("last",), (self._yes_or_no(),), gives_scores=True)
        if self.task in ("rerank", "classify"):
            raise TomlmError(
                f"This checkpoint cannot {self.task}, since it has no head that gives scores. "
                "Choose a ...ForSequenceClassification model, or leave out task."
            )
        if self.task is None and not self._never_generates:
            return None
        if self.task is None and not self._has_head("ForMaskedLM") and why_no_text(self.source.config):
            raise TomlmError(
                f"This checkpoint is a {architectures(self.source.config)[0]}, whose head tomlm does not run. "
                "To embed with its encoder alone, add --task embed."
            )
        settings = self.settings or OutputSettings()
        pooling = settings.pooling or ("mean" if "full" in self.plan.masks else "last")
        return self._pooler((pooling,), (UnitLengthStep(),) if settings.normalize else (), gives_scores=False)

    def weight_map(self, weights: WeightMap) -> WeightMap:
        """The spec's map with the pooler's weights added. A stored head that this task has no use for is ignored."""
        names = {"output.scores": _stored("output.scores", "score")} | weights.names
        heads = [name for role in names if role == "head" or role.startswith("output.") for name in names[role]]
        ignored = tuple(f"{each.name.value}.*" for each in heads)
        modules = self._modules
        for step in modules.steps if modules else ():
            if modules and isinstance(step, DenseStep | NormStep):
                folder, residual = modules.folders[step.role], f"{step.role}.residual"
                names[step.role] = _stored(step.role, f"{folder}.{'norm' if isinstance(step, NormStep) else 'linear'}")
                names[residual] = _stored(residual, f"{folder}.residual")
        return dataclasses.replace(weights, names=names, ignore=weights.ignore + ignored)

    @functools.cached_property
    def _modules(self) -> SentenceModules | None:
        """sentence-transformers' modules, unless they are for another task than the one asked for."""
        folder = self.source.folder
        modules = read_modules(folder) if folder and self.task != "generate" else None
        if modules is None or self.task is None or modules.gives_scores == (self.task != "embed"):
            return modules
        return None

    @property
    def _never_generates(self) -> bool:
        return _never_generates(self.plan, self.settings)

    def _has_head(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in architectures(self.source.config))

    def _classifier(self, head: ClassifierHead) -> Pooler:
        labels, steps = _labels(self.source.config), list[PoolerStep]()
        if head.activation:
            hidden = self.plan.model.hidden
            steps.append(DenseStep(role="output.dense", width=hidden, bias=head.dense_bias, activation=head.activation))
        if head.norm:
            steps.append(NormStep(role="output.norm", norm=head.norm))
        steps.append(DenseStep(role="output.scores", width=len(labels), bias=head.bias))
        pad_id = self.decoder_config.get("pad_token_id") if head.pooling == "last" else None
        pooler = self._pooler((head.pooling,), tuple(steps), gives_scores=True, labels=labels)
        return pooler.model_copy(update={"pad_id": pad_id if type(pad_id) is int else None})

    def _yes_or_no(self) -> TokenScoreStep:
        folder, vocabulary = self.source.tokenizer or self.source.folder, None
        if folder and (folder / "tokenizer.json").exists():
            vocabulary = (read_json(member(folder, "tokenizer.json")).get("model") or {}).get("vocab")
        if not (isinstance(vocabulary, dict) and {"yes", "no"} <= vocabulary.keys()):
            raise TomlmError(
                "A language model reranks by its logits for 'yes' and 'no', and this tokenizer.json lacks those "
                "tokens. Choose a model that was trained to rerank."
            )
        return TokenScoreStep(true_id=vocabulary["yes"], false_id=vocabulary["no"])

    def _pooler(
        self,
        poolings: tuple[Pooling, ...],
        steps: tuple[PoolerStep, ...],
        gives_scores: bool,
        labels: tuple[str, ...] = (),
    ) -> Pooler:
        model, modules, source = self.plan.model, self._modules, self.source
        width = model.head_width * len(poolings)
        text = read_text_settings(source.folder, source.tokenizer or source.folder)
        for step in steps:
            width = width_after(step, width)
            if isinstance(step, TokenScoreStep):
                if self._never_generates or max(step.true_id, step.false_id or 0) >= model.vocab:
                    raise TomlmError("The model has no logits for the tokens that LogitScore names. Check its config.")
                if modules is None:
                    text = text.model_copy(update={"chat": ChatInput()})
        kept = min(modules.kept_width or width, width) if modules and not gives_scores else width
        info = PoolerInfo(
            width=kept,
            labels=labels or (_numbered(width) if gives_scores else ()),
            is_normalized=bool(steps) and isinstance(steps[-1], UnitLengthStep),
            label_activation=_label_activation(source.config.get("problem_type"), width),
            rerank_activation=_rerank_activation(source.config, modules) if gives_scores and width == 1 else "identity",
            text=text,
        )
        return Pooler(poolings=poolings, skips_prompt=bool(modules and modules.skips_prompt), steps=steps, info=info)


def _never_generates(plan: Plan, settings: OutputSettings | None) -> bool:
    return settings is not None or "full" in plan.masks


def _stored(role: str, name: str) -> tuple[StoredName, ...]:
    return (StoredName.alone(role, name, Origin("the pooler", 1, f"weights.{role}")),)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _labels(config: dict[str, Any]) -> tuple[str, ...]:
    named, count = config.get("id2label"), config.get("num_labels", 2)
    if named is None and type(count) is int and 0 < count <= MAX_LABELS:
        return _numbered(count)
    by_number = {str(number): str(label) for number, label in named.items()} if isinstance(named, dict) else {}
    if not by_number or by_number.keys() != set(map(str, range(len(by_number)))):
        raise TomlmError("The config's id2label must name each label, numbered from 0 with no gap. Correct it.")
    labels = [by_number[str(number)] for number in range(len(by_number))]
    if len(set(labels)) == len(labels):
        return tuple(labels)
    # Results are given by label, so two of one name would lose a score.
    return tuple(f"{label} ({number})" if labels.count(label) > 1 else label for number, label in enumerate(labels))


def _label_activation(problem_type: object, labels: int) -> ScoreActivation:
    """As in transformers' text-classification pipeline."""
    if problem_type == "regression":
        return "identity"
    return "sigmoid" if problem_type == "multi_label_classification" or labels == 1 else "softmax"


def _rerank_activation(config: dict[str, Any], modules: SentenceModules | None) -> ScoreActivation:
    """sentence-transformers has kept this in three places over the years. The latest comes first."""
    own = config.get("sentence_transformers")
    stated = (
        (modules and modules.activation)
        or (isinstance(own, dict) and own.get("activation_fn"))
        or config.get("sbert_ce_default_activation_function")
    )
    name = str(stated or "Sigmoid").rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise TomlmError(f"The checkpoint's scores pass through {name}, and tomlm runs only {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]
