"""Record the drafters' goldens from their references. It needs torch, transformers and speculators."""

import importlib.metadata
import json
import sys
from unittest import mock

import numpy as np
import safetensors.torch
import torch

from tests.compiler.drafters.driver import IDS, LENGTHS
from tests.compiler.drafters.goldens import NAMES, STEPS, STRIDE, path_of, target_and_drafter
from tests.compiler.drafters.record_mtp import mtp_drafts, tensor
from tomlm.authoring import reference


def speculators_drafts(target_folder, folder):
    """The package's training pass, in which every token is given."""
    from speculators import SpeculatorModel, SpeculatorModelConfig

    target = reference.load(target_folder)
    config = SpeculatorModelConfig.from_dict(json.loads((folder / "config.json").read_text()))
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.registered_model_class_from_config(config)(config).eval()
    theirs = {"embed_tokens.weight": target.model.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
    stored = theirs | safetensors.torch.load_file(folder / "model.safetensors")
    missing, unexpected = model.load_state_dict(stored, strict=False)
    assert not unexpected
    assert all(name.startswith("verifier_") for name in missing)

    streams = []  # As vLLM gives them for training: the last is without the final norm.
    for module in (target.model.embed_tokens, *target.model.layers):
        module.register_forward_hook(lambda module, inputs, output: streams.append(output))
    target(tensor(IDS))
    taps = torch.cat([streams[index] for index in model.target_layer_ids], dim=-1)
    drafts = eagle3_drafts(model, taps) if config.speculators_model_type == "eagle3" else block_drafts(model, taps)
    if model.use_draft_vocab:
        whole = np.full((*drafts["logits"].shape[:2], model.verifier_vocab_size), -np.inf)
        whole[..., model.t2d.numpy()] = drafts["logits"]
        drafts["logits"] = whole
    return drafts


def eagle3_drafts(model, taps):
    steps = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: steps.append(output[0].numpy()))
    # In training a window stays where it was for the first draft. In use it slides on, so only that one can agree.
    count = 1 if (model.sliding_window or len(IDS)) < len(IDS) else STEPS
    model(taps[:, :-1], tensor(IDS[1:]), torch.zeros_like(tensor(IDS[1:])), ttt_steps=count)
    return {"logits": np.array([[step[length - 1] for step in steps] for length in LENGTHS])}


def block_drafts(model, taps):
    anchors, ids = torch.tensor(LENGTHS), tensor(IDS)
    with (
        mock.patch("speculators.models.dflash.core.select_anchors", return_value=(anchors, anchors > 0)),
        mock.patch(f"{type(model).__module__}.compute_metrics", return_value=(None, None)) as metrics,
    ):
        unused = torch.zeros(1, len(IDS), model.hidden_size)
        model(taps, ids, torch.ones_like(ids), unused, torch.zeros_like(ids), max_anchors=len(LENGTHS))
    logits, _, confidence, *_ = metrics.call_args.args
    outputs = {"logits": logits}
    if getattr(model, "confidence_head", None):
        outputs["confidence"] = confidence.sigmoid()
    first = 0 if model.config.sample_from_anchor else 1
    by_block = {name: each[0].unflatten(0, (len(LENGTHS), -1)) for name, each in outputs.items()}
    return {name: each[:, first : first + STEPS].numpy() for name, each in by_block.items()}


def record(name):
    """The golden's fields. An id that the drafter never gives has null for its logit."""
    target, drafter = target_and_drafter(name)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        drafts = mtp_drafts(name.removeprefix("mtp.")) if drafter == "mtp" else speculators_drafts(target, drafter)
    package = "transformers" if drafter == "mtp" else "speculators"
    fields = {"reference": f"{package} {importlib.metadata.version(package)}"}
    fields["best_ids"] = drafts["logits"].argmax(-1).tolist()
    drafts["logits"] = drafts["logits"][..., ::STRIDE]
    for key, values in drafts.items():
        fields[key] = np.where(np.isfinite(values), values.astype(float).round(5), None).tolist()
    return fields


def write(name):
    lines = [f' "{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in record(name).items()]
    path_of(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        write(name)
