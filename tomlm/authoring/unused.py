"""Tell apart the unused tensors that an author should explain from those that may well be ignored."""

from collections.abc import Sequence

from tomlm.compiler.spec.bind import Bound

LEARNED_ENDINGS = (".weight", ".bias", ".kernel", ".scale")
LEARNED_ADVICE = (
    "the spec does not use this learned weight of a layer. Map it in [weights], with the setting that it belongs to."
)


def split_unused(names: Sequence[str], bound: Bound) -> tuple[list[str], list[str]]:
    """Return the learned weights of the decoder's layers, and then the rest: buffers, towers, drafting layers.

    A spec that ignores a layer's weight may pass on a short prompt, and be wrong on a long one.
    """
    scope = bound.scope
    layers = [scope.layer_prefix(index).replace("{layer}", str(index)) for index in range(bound.plan.model.layers)]
    starts = tuple(prefix + layer for prefix in (*scope.spec.weights.prefixes, "") for layer in layers if layer)
    learned = {name for name in names if name.startswith(starts) and name.endswith(LEARNED_ENDINGS)}
    return sorted(learned), sorted(set(names) - learned)
