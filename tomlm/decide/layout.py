"""Cut a decision's tokens in two: the context, which is prefilled once, and the answers' rows, which continue it."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tomlm.core.errors import TomlmError
from tomlm.decide.fields import Question
from tomlm.decide.prompt import Messages, Prompt
from tomlm.decide.rows import AnswerRows, Ids, shared_length

_REPLY = "TOMLM_REPLY"
_MAX_CACHED_ROWS = 4096


class Layout:
    """The tokens of one schema's decisions.

    Every answer is tokenised whole, in its place in the chat, so each token is the one that real text would have.
    """

    def __init__(
        self,
        prompt: Prompt,
        questions: Sequence[Question],
        render: Callable[[Messages], str],
        encode: Callable[[str], list[int]],
    ) -> None:
        self._prompt, self._render, self._encode = prompt, render, encode
        # A short chat stands in for every context, so that rows are built once.
        self._stand_in = self._up_to_reply([{"role": "user", "content": "Text"}])
        answers = {question: self._tokenise(question, {}) for question in questions}
        everything = list(itertools.chain.from_iterable(answers.values()))
        # The context takes all that the answers share, but for one token before each first fork.
        cut = min(shared_length(everything), *(shared_length(ids) - 1 for ids in answers.values()))
        self._lead, self._first_row = everything[0][:cut], everything[0][cut:]
        self._first_answer = prompt.answers(questions[0], {})[0]
        self.rows = {question: self._rows(ids) for question, ids in answers.items()}
        self._rows_given = functools.lru_cache(_MAX_CACHED_ROWS)(self._build_rows_given)

    def context_ids(self, context: str) -> Ids:
        ids = tuple(self._encode(self._up_to_reply(self._prompt.messages(context)) + self._first_answer))
        if ids[-len(self._first_row) :] != self._first_row:
            raise _unsuitable_template()
        return ids[: -len(self._first_row)]

    def rows_given(self, question: Question, given: Mapping[str, Any]) -> AnswerRows:
        """The question's rows, for a reply in which other fields' values come first."""
        return self._rows_given(question, json.dumps(given))

    def _build_rows_given(self, question: Question, given: str) -> AnswerRows:
        return self._rows(self._tokenise(question, json.loads(given)))

    def _rows(self, answers: Sequence[Ids]) -> AnswerRows:
        if shared_length([self._lead, *answers]) < len(self._lead):
            raise _unsuitable_template()
        return AnswerRows([ids[len(self._lead) :] for ids in answers])

    def _tokenise(self, question: Question, given: Mapping[str, Any]) -> list[Ids]:
        answers = [tuple(self._encode(self._stand_in + text)) for text in self._prompt.answers(question, given)]
        if any(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(sorted(answers))):
            raise TomlmError(f"This tokenizer cannot tell two choices of '{question.field}' apart. Rename one.")
        return answers

    def _up_to_reply(self, messages: Messages) -> str:
        """The chat up to where a reply starts. It is cut from a finished one, so that any reasoning is closed."""
        before, found, _ = self._render([*messages, {"role": "assistant", "content": _REPLY}]).rpartition(_REPLY)
        if not found:
            raise _unsuitable_template()
        return before


def _unsuitable_template() -> TomlmError:
    return TomlmError(
        "This model's chat template does not set a reply apart from the text before it, so fields cannot be scored. "
        "Generate them with json_schema instead."
    )
