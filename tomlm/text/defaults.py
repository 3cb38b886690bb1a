"""How a checkpoint asks to be sampled: its generation_config.json, or else its config.json."""

import dataclasses
import logging
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json
from tomlm.options import RequestOptions
from tomlm.runtime.request import Sampling

logger = logging.getLogger(__name__)

_FILTERS = ("top_k", "top_p", "min_p")
# Settings that change transformers' output and that we lack, each with the value that turns it off.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
}


class GenerationDefaults(BaseModel):
    """The settings of generation_config.json that tomlm applies."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: Annotated[int, Field(ge=0, lt=2**31)] = 0
    max_new_tokens: Annotated[int, Field(gt=0)] | None = None
    eos_token_id: int | tuple[int, ...] = ()

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_json(path), path)

    @classmethod
    def parse(cls, settings: dict[str, Any], path: Path) -> Self:
        stated = {key: value for key, value in settings.items() if value is not None}
        if ignored := [key for key, off in _UNSUPPORTED.items() if stated.get(key, off) != off]:
            logger.warning("%s sets %s, which tomlm does not apply.", path, ", ".join(ignored))
        try:
            return cls.model_validate(stated)
        except ValidationError as error:
            fault = error.errors()[0]
            raise TomlmError(f"{path}: bad value for {fault['loc'][0]}. {fault['msg']}. Correct the file.") from None

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return (self.eos_token_id,) if isinstance(self.eos_token_id, int) else self.eos_token_id

    def sampling(self, options: RequestOptions) -> Sampling:
        """Fill in the sampling options that a request left out."""
        names = {field.name for field in dataclasses.fields(Sampling)}
        chosen = {name: value for name, value in options.given().items() if name in names}
        defaults: dict[str, Any] = self.model_dump(include=names) | {"top_k": max(self.top_k, 0)}
        # A checkpoint is greedy unless it says otherwise, but whoever asks for a filter means to sample.
        if not self.do_sample and chosen.keys().isdisjoint(_FILTERS):
            defaults["temperature"] = 0.0
        return Sampling(**defaults | chosen)


def settings_in_config(config: dict[str, Any]) -> dict[str, Any]:
    """The generation settings in a config.json, for the whole model or for its decoder. Stop ids are read elsewhere."""
    known = {*GenerationDefaults.model_fields, *_UNSUPPORTED} - {"eos_token_id"}
    levels = [level for level in (config.get("text_config"), config) if isinstance(level, dict)]
    stated = {key: value for level in levels for key, value in level.items() if key in known and value is not None}
    if not stated.get("do_sample"):  # These may then be settings of the model, such as its router's.
        stated.pop("top_k", None)
        stated.pop("temperature", None)
    return stated
