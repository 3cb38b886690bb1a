"""Read the files in which sentence-transformers says how a checkpoint is used: its modules, prompts and limits."""

import dataclasses
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from tomlm.compiler.plan.base import Norm
from tomlm.compiler.plan.output import DenseStep, NormStep, PoolerStep, Pooling, TokenScoreStep, UnitLengthStep
from tomlm.core.contract.pooling import ChatInput, TextSettings
from tomlm.core.errors import TomlmError, describe_fault
from tomlm.core.files import MAX_CONFIG_BYTES, member, read_json, read_text

MODULES = "modules.json"
_POOLINGS: dict[str, tuple[Pooling, str]] = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("sqrt_mean", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
"""For each mode, our name and the end of the flag that older files have. Their results are joined in this order."""
_FORMULAS = {
    "Identity": "x",
    "Tanh": "tanh(x)",
    "ReLU": "relu(x)",
    "GELU": "gelu(x)",
    "SiLU": "silu(x)",
    "Sigmoid": "sigmoid(x)",
}
_UNHONOURED = ("query_expansion", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
_GENERIC_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")

_File = TypeVar("_File", bound=BaseModel)


class _ListedModule(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """The class's name. That of another package is given whole, so that it is not taken for a namesake."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _TransformerFile(BaseModel):
    model_config = ConfigDict(extra="allow")

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation"] = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[Literal["chat_template"], dict[str, Any]] = {}


class _ModelFile(BaseModel):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: PositiveInt | None = None


class _PoolingFile(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _DenseFile(BaseModel):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"


class _LogitScoreFile(BaseModel):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


class _TokenizerFile(BaseModel):
    model_max_length: float | None = None
    truncation_side: str = "right"
    model_input_names: list[str] | None = None
    tokenizer_class: str | None = None


@dataclasses.dataclass(frozen=True)
class SentenceModules:
    """What follows the transformer in modules.json."""

    is_classifier: bool
    """Whether the checkpoint's own `...ForSequenceClassification` head gives the scores. Then nothing follows."""
    gives_scores: bool
    poolings: tuple[Pooling, ...]
    skips_prompt: bool
    steps: tuple[PoolerStep, ...]
    folders: dict[str, str]
    """The folder with the weights of each step that has some, by its role."""
    activation: str | None
    """The torch class that a cross-encoder's scores pass through."""
    kept_width: int | None


def read_modules(folder: Path) -> SentenceModules | None:
    if not (folder / MODULES).exists():
        return None
    modules = [module for module in _listed(folder) if module.kind != "Dropout"]
    model, task = _read(_ModelFile, folder, "config_sentence_transformers.json"), _transformer(folder).transformer_task
    kinds = [module.kind for module in modules]
    opening = {"feature-extraction": ["Pooling"], "text-generation": ["LogitScore"]}.get(task, [])
    expected = ["Transformer", *opening]
    may_follow = ("Dense", "LayerNorm", "Normalize") if task == "feature-extraction" else ()
    if kinds[: len(expected)] != expected or any(kind not in may_follow for kind in kinds[len(expected) :]):
        raise TomlmError(
            f"{folder / MODULES} lists {', '.join(kinds) or 'nothing'}. tomlm runs a Transformer that is followed by "
            "Pooling and any of Dense, LayerNorm and Normalize, or by LogitScore, or that is a classifier."
        )

    poolings: tuple[Pooling, ...] = ("last",)
    skips_prompt, steps, folders = False, list[PoolerStep](), {}
    for index, module in enumerate(modules[1:]):
        role, name = f"output.{index}", str(Path(module.path, "config.json"))
        if module.kind == "Pooling":
            settings = _read(_PoolingFile, folder, name, needed=True)
            poolings, skips_prompt = _poolings(settings, folder / name), not settings.include_prompt
        elif module.kind == "LogitScore":
            score = _read(_LogitScoreFile, folder, name, needed=True)
            steps.append(TokenScoreStep(true_id=score.true_token_id, false_id=score.false_token_id))
        elif module.kind == "Normalize":
            steps.append(UnitLengthStep())
        elif module.kind == "LayerNorm":
            steps.append(NormStep(role=role, norm=Norm(type="layer", eps=1e-5, bias=True)))
            folders[role] = module.path
        else:
            steps.append(_dense(_read(_DenseFile, folder, name, needed=True), role, folder / name))
            folders[role] = module.path
    return SentenceModules(
        is_classifier=task == "sequence-classification",
        gives_scores=task != "feature-extraction" or model.model_type == "CrossEncoder",
        poolings=poolings,
        skips_prompt=skips_prompt,
        steps=tuple(steps),
        folders=folders,
        activation=model.activation_fn,
        kept_width=model.truncate_dim,
    )


def read_text_settings(folder: Path | None, tokenizer_folder: Path | None) -> TextSettings:
    tokenizer = _read(_TokenizerFile, tokenizer_folder, "tokenizer_config.json")
    transformer, model = _transformer(folder), _read(_ModelFile, folder, "config_sentence_transformers.json")
    prompts = {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise TomlmError(
            f"{folder}: config_sentence_transformers.json has the default prompt '{model.default_prompt_name}', and "
            "no prompt of that name. Add it there."
        )
    stated_length = int(min(tokenizer.model_max_length or 0, 2**31))  # "No limit" is stored as 1e30.
    inputs, chat = tokenizer.model_input_names, None
    if message := transformer.modality_config.get("message"):
        arguments = transformer.processing_kwargs.get("chat_template", {})
        chat = ChatInput(has_parts=message.get("format") == "structured", arguments=arguments)
    return TextSettings(
        max_tokens=transformer.max_seq_length or (stated_length if stated_length > 0 else None),
        crops_start=tokenizer.truncation_side == "left",
        lower_case=transformer.do_lower_case,
        prompts=prompts,
        default_prompt=model.default_prompt_name,
        marks_pairs="token_type_ids" in inputs if inputs else tokenizer.tokenizer_class not in _GENERIC_TOKENIZERS,
        chat=chat,
    )


def _listed(folder: Path) -> list[_ListedModule]:
    try:
        return TypeAdapter(list[_ListedModule]).validate_json(read_text(member(folder, MODULES), MAX_CONFIG_BYTES))
    except ValidationError as error:
        raise TomlmError(f"{folder / MODULES}: {describe_fault(error)[1]} Download it again.") from None


def _transformer(folder: Path | None) -> _TransformerFile:
    names = sorted(path.name for path in folder.glob("sentence_*config.json")) if folder else []
    name = "sentence_bert_config.json" if "sentence_bert_config.json" in names or not names else names[0]
    settings = _read(_TransformerFile, folder, name)
    if unhonoured := [key for key in _UNHONOURED if (settings.model_extra or {}).get(key)]:
        raise TomlmError(f"{folder}: {name} sets {unhonoured[0]}, which tomlm can't honour. Remove it to do without.")
    return settings


def _poolings(settings: _PoolingFile, path: Path) -> tuple[Pooling, ...]:
    flags = settings.model_extra or {}
    modes = settings.pooling_mode or [mode for mode, (_, old) in _POOLINGS.items() if flags.get(f"pooling_mode_{old}")]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise TomlmError(f"{path} has the pooling mode '{unknown[0]}'. Use one of: {', '.join(_POOLINGS)}.")
    return tuple(_POOLINGS[mode][0] for mode in modes)


def _dense(settings: _DenseFile, role: str, path: Path) -> DenseStep:
    activation = settings.activation_function.rpartition(".")[2]
    if activation not in _FORMULAS:
        raise TomlmError(f"{path} has the activation {activation}, and tomlm runs only {', '.join(_FORMULAS)}.")
    return DenseStep(
        role=role,
        width=settings.out_features,
        bias=settings.bias,
        activation=_FORMULAS[activation],
        residual=settings.use_residual,
    )


def _read(kind: type[_File], folder: Path | None, name: str, needed: bool = False) -> _File:
    """Read one of the checkpoint's files. One that is absent, and not `needed`, has its defaults."""
    is_read = folder is not None and (needed or (folder / name).exists())
    try:
        return kind.model_validate(read_json(member(folder, name)) if folder and is_read else {})
    except ValidationError as error:
        raise TomlmError(f"{folder}: tomlm can't run what {name} describes. {describe_fault(error)[1]}") from None
