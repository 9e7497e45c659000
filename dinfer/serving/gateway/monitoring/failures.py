"""Whether a model is failing, and what may be said of its last error."""

import re
from typing import Literal, NamedTuple

from dinfer.errors import InputError
from dinfer.serving.gateway.monitoring.request_log import without_values

_FAILING_SHARE = 0.05
# So many requests, with none answered, are more than one client's slip.
_ALL_FAILED = 10

_NUMBER = re.compile(r"(?<![\w/])-?\d\w*(?:[.+-]\w+)*")
_ABOUT_A_PROGRAM = re.compile(r"(?:`execute` of the|The) Python model [^:]*(?:: \w+)?")

Privacy = Literal["numbers", "text", "program"]
"""What a model's errors may quote: an engine's numbers, any text, or whatever its own code likes."""


class Recent(NamedTuple):
    """The outcomes of a model's latest requests."""

    answered: int
    faults: int
    """Failures that were the server's or the model's."""
    mistakes: int
    """Those that were the client's: bad input, or a cancellation."""

    @property
    def all_failed(self) -> bool:
        """Even by its clients' mistakes: a new version may take other inputs than they send."""
        return not self.answered and self.faults + self.mistakes >= _ALL_FAILED

    @property
    def error_rate(self) -> float:
        return 1.0 if self.all_failed else self.faults / max(self.answered + self.faults, 1)

    @property
    def is_failing(self) -> bool:
        return self.error_rate >= _FAILING_SHARE


class LastError(NamedTuple):
    time: float
    status: str
    text: str
    was_admitted: bool
    is_passed_on: bool
    """Whether a backend or a program worded it, if it is a program's."""

    def shown(self, privacy: Privacy) -> str:
        """Every client may read the status, so it is told less than the log."""
        text = without_values(self.status, self.text, self.was_admitted)
        if self.status == InputError.code:
            return text
        if privacy == "program" and self.is_passed_on:
            own = _ABOUT_A_PROGRAM.match(text)
            return f"{own[0].rstrip('.')}." if own else "The model's code answered with an error."
        return masked(text, privacy)


def masked(text: str, privacy: Privacy) -> str:
    """dinfer's sentences have an engine's words only after a colon."""
    head, colon, words = text.partition(": ")
    if colon and privacy == "numbers":
        return f"{head}: {_NUMBER.sub('#', words)}"
    return f"{head}." if colon else text
