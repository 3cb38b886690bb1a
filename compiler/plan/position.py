"""Position schemes."""

from typing import Annotated, Literal

from pydantic import Field

from tomlm.compiler.plan.base import Node, Positive, Size


class Unscaled(Node):
    """Pair `i` turns at `base ** (-2i / width)`."""

    type: Literal["default"] = "default"


class LinearScaling(Node):
    """Every pair turns `factor` times slower."""

    type: Literal["linear"]
    factor: Positive


class ProportionalScaling(Node):
    """Pairs and frequencies span the whole head, and only the fastest `fraction` of the pairs turn."""

    type: Literal["proportional"]
    factor: Positive = 1.0


class DynamicScaling(Node):
    """Unscaled up to `model.context`. Longer sequences, whose frequencies would change at each token, are refused."""

    type: Literal["dynamic"]
    factor: Positive


class BandScaling(Node):
    """Slow pairs turn `factor` times slower, fast ones are kept, and a band between them is blended."""

    type: Literal["llama3"]
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Size


class YarnScaling(Node):
    """YaRN: a ramp from kept to slowed pairs, and a factor on cos and sin."""

    type: Literal["yarn"]
    factor: Positive
    original_max_position_embeddings: Size
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


class LongScaling(Node):
    """A factor for each pair, from one list while a sequence fits the original length and from another after."""

    type: Literal["longrope"]
    factor: Positive
    original_max_position_embeddings: Annotated[int, Field(gt=1)]
    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    attention_factor: Positive | None = None


Scaling = Unscaled | LinearScaling | ProportionalScaling | DynamicScaling | BandScaling | YarnScaling | LongScaling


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
    """The same as a count of elements. It wins over `fraction`."""
    reverse: bool = False
    """Turn the other way."""
    scaling: Annotated[Scaling, Field(discriminator="type")] = Unscaled()
    """How the frequencies are stretched. Its keys are those of a config's `rope_parameters`."""

    def rotated(self, head_dim: int) -> int:
        if isinstance(self.scaling, ProportionalScaling):
            return head_dim
        return self.width or -(-int(head_dim * self.fraction) // 2) * 2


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
