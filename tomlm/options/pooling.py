"""The options of `embed`, `rerank` and `classify`."""

from tomlm.core.options import FromOne, Options, option

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class PoolingOptions(Options):
    """How texts are read, whatever is done with them."""

    prompt: str | None = option("A text to put before each input, such as an instruction.", over_http=True)
    prompt_name: str | None = option(
        "The name of one of the model's own prompts, such as query.",
        manual="With neither this nor `prompt`, the model's default prompt is used, if it has one.",
        metavar="NAME",
        over_http=True,
    )
    crop_prompt: bool = option(
        "Crop an input that is too long, instead of refusing it.",
        False,
        manual="Its end is dropped, as in sentence-transformers. A pair loses tokens from its longer text first.",
        other_names=("truncate",),
        over_http=True,
    )


class EmbedOptions(PoolingOptions):
    KIND = "embedding"

    dimensions: FromOne | None = option(
        "Keep only this many elements of each vector.",
        manual="A vector of unit length is then scaled back to unit length.",
        over_http=True,
    )
    normalize: bool = option("Scale each vector to unit length, even if the model does not.", False, over_http=True)


class ScoreOptions(PoolingOptions):
    KIND = "scoring"

    raw_scores: bool = option(
        "Give the logits, with no sigmoid or softmax.", False, manual="Use it for a reward model.", over_http=True
    )
