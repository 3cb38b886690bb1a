"""Quantise a whole weight, a few rows at a time."""

import numpy as np
from jaxtyping import Float

from tomlm.core.formats.bits import in_chunks
from tomlm.core.formats.encodings import CODECS, Encoding, NamedEncoding
from tomlm.core.formats.matrix import Matrix


def choose_encoding(wanted: NamedEncoding, inputs: int, is_embedding: bool) -> tuple[NamedEncoding, int]:
    """The encoding and the group size that a matrix gets when the user asks for `wanted`.

    Four bits cost an embedding table or an LM head too much quality, and can't hold a row of odd length.
    """
    per_value = CODECS[wanted].per_value
    encoding: NamedEncoding = "int8" if per_value > 1 and (is_embedding or inputs % per_value) else wanted
    return encoding, CODECS[encoding].group_size(inputs)


def quantize(weight: Float[np.ndarray, "*experts outputs inputs"], encoding: Encoding) -> Matrix:
    """Raises ValueError if the encoding can't hold the weight."""
    codec, inputs = CODECS[encoding], weight.shape[-1]
    if inputs % codec.per_value:
        raise ValueError(f"{encoding} packs inputs in pairs, and this weight has {inputs}")
    like = Matrix.abstract(weight.shape, weight.dtype, encoding, codec.group_size(inputs))
    rows = weight.reshape(-1, inputs)
    values, scales = (np.empty((len(rows), leaf.shape[-1]), leaf.dtype) for leaf in (like.values, like.scales))

    def convert(chunk: slice) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # Both end in a scale that is not finite.
            values[chunk], scales[chunk] = codec.encode(rows[chunk].astype(np.float32))

    in_chunks(convert, len(rows), inputs)
    if not np.isfinite(scales).all():
        raise ValueError(f"the weight holds NaN, infinity or a value too large for {encoding}")
    values, scales = values.reshape(like.values.shape), scales.reshape(like.scales.shape)
    return Matrix(values, scales, like.shape, encoding, like.group)
