"""The many spellings of RoPE in configs, brought to one."""

import typing
from typing import Any

from tomlm.compiler.plan.position import Scaling
from tomlm.core.expressions import ExpressionError, Lookup

KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
CONSULTED = ("layer_type", "layer_types", "max_position_embeddings")
"""The other names that `normalise` looks up."""
_OLD_TYPES = {"su": "longrope", "mrope": "default"}
_SCALING_KEYS = {
    typing.get_args(scaling.model_fields["type"].annotation)[0]: scaling.model_fields.keys()
    for scaling in typing.get_args(Scaling)
}
"""The settings of each type of scaling."""
_SHARED_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}


def normalise(optional: Lookup, layer: int) -> dict[str, Any] | None:
    """Return what expressions see as `rope`: this layer's parameters, with `base`, `fraction` and `scaling`.

    `optional` gives a config key or a named value, and None if there is none. A layer with no RoPE gets None.
    """
    parameters = _parameters_of_layer(optional, layer)
    if parameters is None:
        return None
    given = {key: value for key, value in dict(parameters).items() if value is not None}
    kind = str(given.get("rope_type", given.get("type", "default")))
    kind = _OLD_TYPES.get(kind, kind)
    longest = optional("max_position_embeddings")
    original = optional("original_max_position_embeddings") or given.get("original_max_position_embeddings") or longest
    derived = {"type": kind, "original_max_position_embeddings": original}
    if kind in ("yarn", "longrope") and "factor" not in given and longest:
        derived["factor"] = longest / original
    complete = given | derived
    own_keys = _SCALING_KEYS.get(kind, ["type"])
    return complete | {
        "base": given.get("rope_theta") or optional("rope_theta"),
        "fraction": given.get("partial_rotary_factor") or optional("partial_rotary_factor") or 1.0,
        "scaling": {key: complete[key] for key in own_keys if key in complete},
        "other": sorted(given.keys() - own_keys - _SHARED_KEYS),
    }


def _parameters_of_layer(optional: Lookup, layer: int) -> Any:
    old = optional("rope_scaling") or {}
    new = optional("rope_parameters") or {}
    if not isinstance(old, dict) or not isinstance(new, dict):
        raise ExpressionError("the config's rope_parameters and rope_scaling must each be an object or null.")
    if _is_by_type(old):
        return old[_layer_type(optional, layer, old)]
    if not _is_by_type(new):
        return old or new

    layer_type = _layer_type(optional, layer, new)
    if layer_type != "full_attention" or new[layer_type] is None:
        return new[layer_type]
    # A flat rope_scaling beside parameters by layer type is for the global layers.
    renamed = {"rope_type": old["type"]} if "type" in old else {}
    return new[layer_type] | old | renamed


def _layer_type(optional: Lookup, layer: int, by_type: dict[str, Any]) -> Any:
    types = optional("layer_types")
    layer_type = optional("layer_type") or (types[layer] if types else "full_attention")
    if layer_type not in by_type:
        raise ExpressionError(f"the config's rope_parameters has no entry for '{layer_type}' layers.")
    return layer_type


def _is_by_type(parameters: dict[str, Any]) -> bool:
    """Tell whether the parameters come as one table for each type of layer."""
    return any(isinstance(value, dict) for value in parameters.values())
