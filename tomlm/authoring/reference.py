"""transformers as the outside reference. Only this module and its importers need torch."""

import json
import logging
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from tomlm.authoring.golden import MAX_PARAMETERS, Golden, Indices, Integers, Normal, Recipe
from tomlm.authoring.record import PROMPT_TOKENS, Logits, record_golden
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.files import read_json

try:
    import torch
    import transformers
except ImportError as error:
    raise TomlmError(f"This needs torch and transformers ({error}). Run `pip install 'tomlm[reference]'`.") from None

logger = logging.getLogger(__name__)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

NAME = f"transformers {transformers.__version__}"
WINDOW_KEYS = ("sliding_window", "window_size", "attention_chunk_size")
SAVED_CONSTANTS = ("beta", "eps")
# transformers saves these buffers, and works them out from the config if a checkpoint lacks them.
DERIVED_BUFFERS = (".slope_rate", ".query_decay", ".key_decay", ".diagonal_decay")
SELECTION_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")


def parse_config(config: Mapping[str, Any]) -> Any:
    model_type, known = config.get("model_type"), transformers.CONFIG_MAPPING.keys()
    if model_type not in known:
        raise TomlmError(
            f"{NAME} has no model type {model_type!r}.{did_you_mean(str(model_type), known)} "
            "To record from another implementation, call tomlm.authoring.record_golden."
        )
    try:
        with tempfile.TemporaryDirectory() as folder:  # Only its file reader knows all of transformers' spellings.
            Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each config class validates in its own way.
        raise TomlmError(f"{NAME} refuses this config: {error}") from error


def resolve(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with every default spelled out."""
    return dict(json.loads(parse_config(config).to_json_string(use_diff=False)))


def default_config(model_type: str) -> dict[str, Any]:
    """Return the config.json that transformers writes for a type's defaults."""
    return dict(json.loads(parse_config({"model_type": model_type}).to_json_string()))


def load(folder: Path, config: Mapping[str, Any] | None = None, pools: bool = False) -> Any:
    """Load the checkpoint in float32 with plain attention, running none of its own code.

    `config` takes the place of the checkpoint's own. With `pools`, a language model is loaded without its head.
    """
    parsed = parse_config(config or read_json(folder / "config.json"))
    pools = pools or is_pooling(parsed)
    model, report = _model_class(parsed, pools).from_pretrained(
        folder,
        config=parsed,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,
        local_files_only=True,
        output_loading_info=True,
    )
    if pools:  # It may leave a head of the checkpoint's unused, or have a pooler whose result is never read.
        missing = [name for name in report["missing_keys"] if not name.startswith("pooler.")]
        report = report | {"missing_keys": missing, "unexpected_keys": []}
    report["missing_keys"] = [name for name in report["missing_keys"] if not name.endswith(DERIVED_BUFFERS)]
    if faults := {kind: sorted(map(str, names))[:3] for kind, names in report.items() if names}:
        raise TomlmError(f"{NAME} does not load this checkpoint cleanly, so it is no reference for it: {faults}")
    return model.eval().requires_grad_(False)


def logits_of(model: Any) -> Logits:
    return lambda ids: model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


class FirstOfEquals(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Makes `topk` take the first of equal elements, as tomlm does. torch leaves that choice open.

    Such ties are common: in a first layer, a score that reads no position is the same wherever a token recurs.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = function in (torch.topk, torch.Tensor.topk)
        return (_stable_topk if is_topk else function)(*args, **kwargs or {})


def _stable_topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    in_order = torch.sort(input, dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([each.narrow(dim, 0, k).contiguous() for each in in_order])


def jittered_logits(model: Any, ids: list[int]) -> Any:
    """Compute logits with the embedding's last bit changed, so that every rounding after it falls differently."""
    random = torch.Generator().manual_seed(0)

    def jitter(module: Any, inputs: Any, rows: Any) -> Any:
        return rows * (1 + torch.finfo(rows.dtype).eps * torch.randint(-1, 2, rows.shape, generator=random))

    with model.get_input_embeddings().register_forward_hook(jitter), FirstOfEquals():
        return logits_of(model)(ids)


def count_parameters(config: Mapping[str, Any]) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in _build(config).parameters())


def check_is_small(config: Mapping[str, Any]) -> None:
    if (parameters := count_parameters(config)) > MAX_PARAMETERS:
        raise TomlmError(
            f"This config has {parameters:,} parameters, and a golden at most {MAX_PARAMETERS:,}. "
            "Make its sizes smaller with --set KEY=VALUE."
        )


def record(config: Mapping[str, Any], seed: int = 0) -> Golden:
    """Record a golden. Its config is stored as given: old spellings and omitted keys stay that way."""
    check_is_small(config)
    text = parse_config(config).get_text_config().to_dict()
    for key in WINDOW_KEYS:
        if isinstance(text.get(key), int) and text[key] >= PROMPT_TOKENS:
            logger.warning("The prompt of %d tokens does not test %s = %d.", PROMPT_TOKENS, key, text[key])
    return record_golden(config, stored_tensors(config), lambda path: logits_of(load(path)), reference=NAME, seed=seed)


def stored_tensors(config: Mapping[str, Any]) -> dict[str, Recipe]:
    """Decide how to draw each tensor that `save_pretrained` writes.

    Saving renames, splits and joins parameters. So each is filled with the number of its distribution, and the saved
    file shows where that went. A table of experts is filled with minus their number.
    """
    torch.manual_seed(0)
    model = _build(config)
    state = model.state_dict(keep_vars=True)
    saved_buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in state]
    distributions: list[tuple[float, float]] = []
    for name, tensor in [*model.named_parameters(), *saved_buffers]:
        if not tensor.is_floating_point():
            owner = model.get_submodule(name.rpartition(".")[0])
            if hasattr(owner, "num_experts") and not tensor.any():  # A router's table, which starts blank.
                tensor.fill_(-owner.num_experts)
            continue
        distribution = _distribution(name, model.get_submodule(name.rpartition(".")[0]), tensor.detach())
        if distribution not in distributions:
            distributions.append(distribution)
        tensor.data = torch.full(tensor.shape, float(distributions.index(distribution)))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = safetensors.numpy.load_file(Path(folder, "model.safetensors"))

    def recipe(marks: Any) -> Recipe:
        if marks.dtype.kind == "f":
            return Normal(marks.shape, *distributions[int(marks.flat[0])])
        if marks.min() == marks.max() < 0:
            return Indices(marks.shape, -int(marks.flat[0]))
        return Integers(marks.shape, tuple(map(int, marks.flat)))

    return {name: recipe(marks) for name, marks in saved.items() if not name.endswith(DERIVED_BUFFERS)}


def _distribution(name: str, owner: Any, initial: Any) -> tuple[float, float]:
    """Choose a mean and scale that keep activations near unit size, and make the tensor matter to the output."""
    leaf = name.rpartition(".")[2]
    first = float(initial.flatten()[0])
    is_constant = bool((initial == first).all())
    level = float(f"{first:.6g}") if is_constant else 0.0  # A norm's gain starts at 1, say.
    if leaf in SAVED_CONSTANTS:
        return level, 0.0
    if math.isinf(level):  # A limit that clips starts out of reach.
        return math.copysign(1.5, level), 0.2
    if leaf == "A_log":  # Slow decay, so that recurrent state outlives a few tokens.
        return -1.0, 0.7
    if leaf == "dt_bias" or name.endswith("dt_proj.bias"):
        return -1.0, 0.5
    if leaf in SELECTION_BIASES:
        return 0.0, 0.15
    if leaf == "sinks":
        return 1.0, 1.0
    if isinstance(owner, torch.nn.Embedding):
        return 0.0, 0.25
    if leaf.endswith("bias") and leaf != "position_bias":
        return 0.0, 0.08  # Larger biases drown the input, and the output settles on one token.
    if isinstance(owner, torch.nn.Conv1d):
        return 0.0, round(initial[0].numel() ** -0.5, 3)
    if initial.squeeze().ndim >= 2 and level != 1.0:
        inputs = initial.shape[0 if isinstance(owner, transformers.Conv1D) else -1]
        return 0.0, round(inputs**-0.5, 3)
    is_in_a_layer = any(part.isdigit() for part in name.split("."))
    if leaf == "weight" and initial.ndim == 1 and not is_in_a_layer:
        # Gains of either sign on the final norm stop a tied head from predicting its own input for ever.
        return level - 1.0, 1.0
    return level, round(0.3 * abs(level or 1.0), 6)


def _is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def is_pooling(config: Any) -> bool:
    """Whether the config describes an encoder or a classifier, and not a model that generates."""
    has_decoder = getattr(config, "is_decoder", False) or hasattr(config, "decoder_layers")
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not has_decoder
    return is_encoder or _is_classifier(config) or getattr(config, "use_bidirectional_attention", None) is True


def _model_class(config: Any, pools: bool) -> Any:
    """Choose the class to build. A multimodal wrapper is built whole, so that its tensors are named as published."""
    if pools:
        return transformers.AutoModelForSequenceClassification if _is_classifier(config) else transformers.AutoModel
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and ("text_config" in config.sub_configs or not is_causal):
        return transformers.AutoModelForImageTextToText
    if is_causal:
        return transformers.AutoModelForCausalLM
    raise TomlmError(f"{NAME} has no causal language model of type {config.model_type!r}.")


def _build(config: Mapping[str, Any]) -> Any:
    parsed = parse_config(config)
    model_class = _model_class(parsed, is_pooling(parsed))
    try:
        return model_class.from_config(
            parsed, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    except Exception as error:  # Each model validates in its own way.
        nulls = [key for key, value in config.items() if value is None and not key.endswith("_token_id")]
        repair = f" It may need a value for {', '.join(nulls)}: see --set of `tomlm spec record`." if nulls else ""
        raise TomlmError(f"{NAME} cannot build a model from this config: {error!r}.{repair}") from error
