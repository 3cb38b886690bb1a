"""Turn a model's reasoning on and off, for each API that can ask for that."""

import dataclasses
import re
from typing import Self

from tomlm.chat.style import ChatStyle
from tomlm.serve.protocol.errors import RequestError
from tomlm.serve.protocol.exchange import Json

_TESTS_THINKING = re.compile(r"\b(el)?if (not )?thinking\b")


@dataclasses.dataclass(frozen=True)
class ThinkingSwitch:
    """How a model's reasoning is turned on and off."""

    reasons: bool
    variable: str | None
    """The template argument that does it, if there is one."""
    has_levels: bool
    """Whether the template reads `reasoning_effort`."""

    @classmethod
    def of(cls, style: ChatStyle) -> Self:
        template, variable = style.template, None
        if template.reads("enable_thinking"):
            variable = "enable_thinking"
        elif _TESTS_THINKING.search(template.source):
            variable = "thinking"
        return cls(style.may_reason, variable, template.reads("reasoning_effort"))

    @property
    def heeds_effort(self) -> bool:
        """Whether an effort could change the reply. A model that never reasons writes the same at any."""
        return self.reasons or self.has_levels or self.variable is not None

    def arguments(self, on: bool) -> Json:
        return {self.variable: on} if self.variable else {}

    def require_off(self, field: str) -> None:
        if self.reasons and not self.variable:
            raise RequestError(f"This model's chat template cannot turn reasoning off. Remove {field}.", param=field)
