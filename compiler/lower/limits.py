"""The sizes that a model is compiled for: its context, its buckets, and how far its state can roll back."""

import logging

from tomlm.compiler.plan.drafter import DrafterPlan
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.position import DynamicScaling, Learned
from tomlm.core.contract.manifest import Bucket, Phase
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.profile import DeviceProfile
from tomlm.core.options import MAX_ROLLBACK, CompileOptions

log = logging.getLogger(__name__)

STEPPING_DRAFTER_ROLLBACK = 7
"""A drafter that guesses a token at a time is seldom right for longer, and each token's room takes memory."""


def rollback_tokens(options: CompileOptions, drafter: DrafterPlan | None) -> int:
    """How many tokens recurrent state must be able to take back."""
    if options.max_rollback or drafter is None:
        return options.max_rollback
    block = drafter.settings.block
    return min(block.drafts, MAX_ROLLBACK) if block else STEPPING_DRAFTER_ROLLBACK


def context_length(plan: Plan, asked: int | None) -> int:
    """The context that was asked for, if the model's positions allow it, or else the model's own."""
    trained = plan.model.context
    if asked is not None and asked > trained:
        if isinstance(plan.added_position, Learned):
            raise TomlmError(f"--max-context is {asked:,}, but the model has learned only {trained:,} positions.")
        if any(isinstance(rope.scaling, DynamicScaling) for rope, _ in plan.rotations):
            raise TomlmError(
                f"--max-context is {asked:,}, but dynamic RoPE is supported only up to its original {trained:,} "
                "tokens: past them, every token would change all cached keys."
            )
        log.warning("A context of %d tokens is past the %d that the model was made for.", asked, trained)
    return asked or trained


def step_buckets(profile: DeviceProfile, options: CompileOptions, is_offloading: bool) -> tuple[Bucket, ...]:
    """The profile's sizes, up to a last one that is exactly the limit that the options set."""
    usual_sequences = profile.offloading_sequences if is_offloading else profile.decode_buckets[-1]
    usual_tokens = profile.offloading_step_tokens if is_offloading else profile.prefill_buckets[-1]
    max_sequences, max_tokens = options.max_sequences or usual_sequences, options.max_step_tokens or usual_tokens

    def up_to(limit: int, phase: Phase, sizes: tuple[int, ...]) -> list[Bucket]:
        kept = [size for size in sizes if size < limit] + [limit]
        return [Bucket(phase=phase, tokens=size, sequences=min(size, max_sequences)) for size in kept]

    return (
        *up_to(max_tokens, "prefill", profile.prefill_buckets),
        *up_to(max_sequences, "decode", profile.decode_buckets),
    )
