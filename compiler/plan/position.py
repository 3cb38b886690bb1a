"""The position schemes, and the ways in which RoPE is stretched."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tomlm.compiler.plan.base import Node, Positive, Size


class Unscaled(Node):
    """Pair `i` turns at `base ** (-2i / width)`."""

    type: Literal["default"] = "default"


class LinearScaling(Node):
    """Every pair turns `factor` times slower."""

    type: Literal["linear"]
    factor: Positive
    """Divides every frequency."""


class ProportionalScaling(Node):
    """Pairs and frequencies span the whole head, and only the fastest `fraction` of the pairs turn."""

    type: Literal["proportional"]
    factor: Positive = 1.0
    """Divides the frequency of each pair that turns."""


class DynamicScaling(Node):
    """Unscaled up to `model.context`. Longer sequences, whose frequencies would change at each token, are refused."""

    type: Literal["dynamic"]
    factor: Positive
    """Has no effect, since it would act only past `model.context`."""


class BandScaling(Node):
    """Slow pairs turn `factor` times slower, fast ones are kept, and a band between them is blended."""

    type: Literal["llama3"]
    factor: Positive
    """Divides the frequencies of the slow pairs."""
    low_freq_factor: Positive
    """A pair that turns fewer times than this over the original length is slow."""
    high_freq_factor: Positive
    """A pair that turns more times than this is fast."""
    original_max_position_embeddings: Size
    """The length that the model was first trained on."""


class YarnScaling(Node):
    """YaRN: a ramp from kept to slowed pairs, and a factor on cos and sin."""

    type: Literal["yarn"]
    factor: Positive
    """Divides the frequencies of the slowed pairs."""
    original_max_position_embeddings: Size
    """The length that the model was first trained on."""
    beta_fast: Positive = 32.0
    """A pair that turns more times than this over the original length is kept."""
    beta_slow: Positive = 1.0
    """A pair that turns fewer times than this is fully slowed."""
    truncate: bool = True
    """Round the ends of the ramp outwards, to whole pairs."""
    attention_factor: Positive | None = None
    """The factor on cos and sin. By default `m(1)`, where `m(s) = 1 + 0.1 * s * log(factor)`."""
    mscale: float | None = None
    """If this and `mscale_all_dim` are both set, that default is `m(mscale) / m(mscale_all_dim)`."""
    mscale_all_dim: float | None = None
    """See `mscale`."""


class LongScaling(Node):
    """A factor for each pair, from one list while a sequence fits the original length and from another after."""

    type: Literal["longrope"]
    factor: Positive
    """How far the context was stretched. It sets only the default of `attention_factor`."""
    original_max_position_embeddings: Annotated[int, Field(gt=1)]
    """The length that the model was first trained on."""
    short_factor: tuple[Positive, ...]
    """Divides each pair's frequency, while the sequence fits that length."""
    long_factor: tuple[Positive, ...]
    """Divides each pair's frequency, once the sequence is longer than that."""
    attention_factor: Positive | None = None
    """The factor on cos and sin. By default, `sqrt(1 + log(factor) / log(original length))`."""


Scaling = Unscaled | LinearScaling | ProportionalScaling | DynamicScaling | BandScaling | YarnScaling | LongScaling


def _joined(items: Any) -> Any:
    if not isinstance(items, list):
        return items
    return [each for item in items for each in (item if isinstance(item, list) else [item])]


class Rope(Node):
    """Rotate queries and keys."""

    scheme: Literal["rope"]
    pairing: Literal["halves", "neighbours"]
    """Element `i` turns with element `i + width / 2`, or element `2i` with `2i + 1`."""
    base: Annotated[float, Field(gt=1)] = 10_000.0
    """The base of the frequencies."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of each head that turns, counted from its start."""
    width: Size | None = None
    """The number of elements of each head that turn. It overrides `fraction`."""
    reverse: bool = False
    """Turn the other way."""
    scaling: Annotated[Scaling, Field(discriminator="type")] = Unscaled()
    """How the frequencies are stretched. Its keys are those of a config's `rope_parameters`."""
    axes: Annotated[tuple[Literal[0, 1, 2], ...], BeforeValidator(_joined)] = ()
    """For each pair, what it follows in an image: 0 is the image's start, 1 the row and 2 the column. Text is alike on
    all three. Lists within the list are joined, and pairs past its end follow 0."""
    order: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    """For each pair, the number of the pair whose usual frequency it takes."""

    def rotated(self, head_dim: int) -> int:
        """How many elements of a head turn."""
        if isinstance(self.scaling, ProportionalScaling):
            return head_dim
        return self.width or 2 * math.ceil(int(head_dim * self.fraction) / 2)

    def check_width(self, head_dim: int) -> None:
        width = self.rotated(head_dim)
        if width % 2 or not 0 < width <= head_dim:
            raise ValueError(f"position rotates {width} elements, which must be even and at most {head_dim}.")
        if self.order is not None and (len(self.order) != width // 2 or max(self.order) >= width // 2):
            raise ValueError(f"position.order needs {width // 2} entries, each below that number.")
        long = self.scaling
        if isinstance(long, LongScaling) and not len(long.short_factor) == len(long.long_factor) == width // 2:
            raise ValueError(f"short_factor and long_factor each need {width // 2} entries, one for each pair.")


class Alibi(Node):
    """Add to each score its head's slope times (key position - query position)."""

    scheme: Literal["alibi"]
    max_bias: Positive = 8.0
    """The smallest slope is `2 ** -max_bias`."""
    scale: Positive = 1.0
    """Multiplies every slope."""


class Learned(Node):
    """Add a row of a learned table to the embedding."""

    scheme: Literal["learned"]
    offset: Annotated[int, Field(ge=0)] = 0
    """The row of position 0. The table has `model.context + offset` rows."""


class Sinusoidal(Node):
    """Add fixed waves to the embedding: all the sines, then all the cosines."""

    scheme: Literal["sinusoidal"]
    offset: Annotated[int, Field(ge=0)] = 0
    """Added to each position."""
    steps: Size | None = None
    """Wave `i` has the frequency `10000 ** (-i / steps)`. By default, half the hidden size."""


class NoPosition(Node):
    """Only the causal mask tells positions apart."""

    scheme: Literal["none"] = "none"


Position = Annotated[Rope | Alibi | Learned | Sinusoidal | NoPosition, Field(discriminator="scheme")]
