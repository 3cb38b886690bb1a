"""The base of everything that a manifest is made of."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable data that is saved as JSON, and checked when it is read."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
