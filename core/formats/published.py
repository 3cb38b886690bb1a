"""How a published checkpoint packs its matrices: what its config declares, and which scheme reads each tensor."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tomlm.core.errors import TomlmError
from tomlm.core.formats.schemes import mlx
from tomlm.core.formats.schemes.declared import Declared, is_mlx, read_settings
from tomlm.core.formats.schemes.scheme import PLAIN, Form, Headers, Scheme, Stored, module_of

SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where a scheme is declared when config.json does not, and the method that each file stands for."""

SAVED_BY_MLX = "_saved_by_mlx"
"""A key that is added to the config of a checkpoint whose files say so, since nothing else tells an unquantised one."""

ALWAYS_UNUSED = ("*.input_scale", "*.k_scale", "*.v_scale")
UNUSED_WHEN_PACKED = (
    *("*.activation_scale", "*_activation_scale", "*_input_scale", "*.input_scale_ub", "*.output_scale"),
    *("*.kv_scale", "*.q_scale", "*.prob_scale", "*.qscale_act", "*.input_global_scale"),
    *("*.input_zero_point", "*.output_zero_point", "*.[qkv]_zero_point", "*.k_proj.k_bias", "*.v_proj.v_bias"),
)
SCALE_ENDINGS = (
    *(".scales", ".biases", ".qzeros", ".g_idx", ".scale", ".weight_scale", ".weight_scale_inv", ".weight_scale_2"),
    *(".weight_global_scale", ".weight_zero_point", ".weight_shape", ".weight_g_idx"),
)


@dataclasses.dataclass(frozen=True)
class Packing:
    """The schemes of one checkpoint. `Packing()` stands for one that packs nothing."""

    declared: Declared = dataclasses.field(default_factory=Declared)

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Packing":
        """What a config declares."""
        if not (settings := quantization_settings(config)):
            return cls()
        try:
            packing = cls(read_settings(settings, config))
            packing._scheme_named([""])  # This compiles the patterns, which may be malformed too.
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
            raise TomlmError(f"The config's quantization_config is malformed ({error!r}). Download it again.") from None
        return packing

    @functools.cached_property
    def schemes(self) -> tuple[Scheme, ...]:
        declared = self.declared
        schemes = dict.fromkeys([declared.usual, declared.for_experts, *declared.by_pattern.values()])
        return tuple(scheme for scheme in schemes if scheme)

    @property
    def unused_scales(self) -> tuple[str, ...]:
        """The tensors that round activations and the cache. Both are kept more exactly here."""
        return (*ALWAYS_UNUSED, *UNUSED_WHEN_PACKED) if self.schemes else ALWAYS_UNUSED

    def stored(self, name: str, headers: Headers, inputs: int = 0) -> Stored:
        """The weight that a tensor holds. Raises ValueError, with the reason, for one that cannot be read.

        Its dtype and shapes say which scheme it is in. Where two fit, such as 4 bits in groups of 64 and 8 bits in
        groups of 32, the one that gives it `inputs` columns is right.
        """
        if name.endswith(mlx.KEY_MAPS):
            values = name.removesuffix(mlx.KEY_MAPS) + mlx.VALUE_MAPS
            if values not in headers:
                raise ValueError(f"'{name}' is half of a map, and the checkpoint lacks the other, '{values}'.")
            return mlx.join_latent_maps(self._stored(name, headers, 0), self._stored(values, headers, inputs))
        return self._stored(name, headers, inputs)

    def usual_form(self, modules: Sequence[str], inputs: int, is_expert: bool, is_table: bool) -> Form:
        """What such a checkpoint makes of a matrix that goes by these names, judged from its config alone."""
        named = self._scheme_named(modules)
        scheme = named[0] if named else (is_expert and self.declared.for_experts) or self.declared.usual
        if scheme is None or (is_table and not named and not scheme.packs_tables):
            return PLAIN
        return scheme.usual_form(inputs, is_expert)

    def _stored(self, name: str, headers: Headers, inputs: int) -> Stored:
        header = headers[name]
        if header.encoding != "plain":
            return Stored(
                name, header.shape, header.encoding, header.group, repack=lambda store: store.read_packed(name)
            )
        if header.dtype == np.int64 or (header.dtype.itemsize > 1 and jnp.issubdtype(header.dtype, jnp.floating)):
            return Stored(name, header.shape)
        named = self._scheme_named([module_of(name)]) if len(self.schemes) > 1 else []
        found, errors = [], []
        for scheme in (*named, *self.schemes):
            try:
                if scheme and (stored := scheme.find(name, headers)):
                    found.append(stored)
            except ValueError as error:
                errors.append(error)
        if found:
            return next((stored for stored in found if stored.shape[-1] == inputs), found[0])
        if errors:
            raise errors[0]
        raise ValueError(f"'{name}' holds {header.dtype}, and the config has no quantization_config that explains it.")

    def _scheme_named(self, modules: Sequence[str]) -> list[Scheme | None]:
        """What the patterns that name one of these modules say of it. None is for a module that is left plain."""
        by_pattern = self.declared.by_pattern
        named = []
        for module in modules:
            words = module.split(".")
            runs = (".".join(words[start:stop]) for start in range(len(words)) for stop in range(len(words), start, -1))
            named += [by_pattern[run] for run in runs if run in by_pattern]
            named += [scheme for pattern, scheme in self._wildcards if pattern.match(module)]
        return named

    @functools.cached_property
    def _wildcards(self) -> list[tuple[re.Pattern[str], Scheme | None]]:
        return [
            (re.compile(pattern[3:] if pattern.startswith("re:") else fnmatch.translate(pattern + "*")), scheme)
            for pattern, scheme in self.declared.by_pattern.items()
            if pattern.startswith("re:") or "*" in pattern
        ]


def is_from_mlx(config: Mapping[str, Any]) -> bool:
    """Whether MLX has converted the checkpoint. That renames some tensors, and changes the numbers of others."""
    return bool(config.get(SAVED_BY_MLX)) or is_mlx(quantization_settings(config))


def quantization_settings(config: Mapping[str, Any]) -> Any:
    """What a config says of quantisation, under any of its names, and for the whole model or for its decoder."""
    for level in (config, config.get("text_config")):
        if isinstance(level, Mapping):
            if is_mlx(level.get("quantization")):  # MLX may leave the settings of what it converted from.
                return level["quantization"]
            if settings := level.get("quantization_config") or level.get("compression_config"):
                return settings
    return None
