"""Open an artifact: with its stored programs if they serve, or else by lowering its plan again."""

import dataclasses
import logging
from pathlib import Path

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.options import CompileOptions
from tomlm.loading.opened import (
    DrafterChoice,
    OpenedModel,
    lower_again,
    parse_recorded,
)
from tomlm.runtime.artifact import Artifact
from tomlm.text.assets import TEXT_FILES, VOCABULARY_FILES
from tomlm.text.implied import IMPLIED_FILE

logger = logging.getLogger(__name__)


_OPTIONS_THAT_CHOOSE_WEIGHTS = ("spec", "task", "random_weights")


def open_artifact(folder: Path, options: CompileOptions, relower: bool, drafter: DrafterChoice | None) -> OpenedModel:
    artifact = Artifact(folder, functions=not relower)
    artifact.refuse_added((*TEXT_FILES, *VOCABULARY_FILES, IMPLIED_FILE))
    if artifact.manifest.max_rollback is None:  # It has no state to roll back.
        options = options.replace(max_rollback=None)
    changed = _changed_options(artifact, options)
    recorded = {name: value for name, value in artifact.build.options.items() if name != "target"} | options.given()
    stored = artifact.manifest.drafter
    if drafter and drafter.source == "mtp" and stored and stored.is_from_target:
        if drafter.quantize:
            raise TomlmError(f"{folder} holds its drafter already. Give --draft-quantize when you compile it.")
        drafter = None
    if relower:
        why_lower = f"{folder} is opened with relower"
    elif drafter:
        why_lower = f"{folder} is given a drafter"
    elif changed:
        why_lower = f"{folder} was compiled with another {changed[0]}"
    elif obstacle := artifact.obstacle():
        why_lower = f"The functions in {folder} can't be used: {obstacle}"
    else:
        why_lower = None

    if why_lower:
        compiled = lower_again(artifact, parse_recorded(recorded), why_lower, drafter)
    else:
        compiled, kernels = artifact.compiled(), artifact.manifest.kernels
        if (best := choose_kernels(kernels.dtype).name) != kernels.name:
            logger.warning("%s uses the %s kernels. With relower it would use %s.", folder, kernels.name, best)

    def open_tower() -> CompiledSpec:
        tower = Artifact(artifact.tower_folder(), functions=not why_lower)
        if why := why_lower or ((obstacle := tower.obstacle()) and f"The image tower can't be used: {obstacle}"):
            return lower_again(tower, parse_recorded(recorded), why)
        return tower.compiled()

    if IMAGE_PREFILL in compiled.manifest.programs:
        compiled = dataclasses.replace(compiled, open_tower=open_tower)
    return OpenedModel(compiled, recorded, folder, artifact.build.model_type, artifact.build.kv_memory)


def _changed_options(artifact: Artifact, options: CompileOptions) -> list[str]:
    """Name the given options that differ from the artifact's, and refuse those that its weights rule out."""
    manifest, stored = artifact.manifest, artifact.build.options
    in_effect = stored | {
        "dtype": manifest.kernels.dtype,
        "max_context": manifest.max_context,
        "tp": manifest.tp,
        "ep": manifest.ep,
        "max_adapters": manifest.adapter_slots,
        "max_rollback": manifest.max_rollback,
    }
    changed = [name for name, value in options.given().items() if in_effect.get(name) != value]
    for name in changed:
        if name in _OPTIONS_THAT_CHOOSE_WEIGHTS:
            raise TomlmError(f"{artifact.folder} is an artifact, whose spec and weights are fixed. Leave out {name}.")
    if "quantize" in changed and "quantize" in stored:
        raise TomlmError(
            f"{artifact.folder} is already {stored['quantize']}. Quantise the original checkpoint instead."
        )
    return changed
