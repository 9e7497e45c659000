"""A text as it is generated, and how fast that was."""

import sys
import time
import unicodedata
from collections.abc import Iterable

from dinfer.cli.console import print_json
from dinfer.errors import Error
from dinfer.formatting import counted, printable
from dinfer.serving.generation.text import Ending

# The last two join emoji, and belong to the spelling of some scripts.
_KEPT = "\n\t\u200c\u200d"


def print_text(pieces: Iterable[str | Ending], since: float, as_json: bool) -> None:
    """`since` is when the text was asked for, by `time.perf_counter`."""
    text, times, ending = "", [], None
    try:
        for piece in pieces:
            if isinstance(piece, Ending):
                ending = piece
                continue
            text += piece
            times.append(time.perf_counter() - since)
            if not as_json:
                print("".join(map(_harmless, piece)), end="", flush=True)
    finally:
        if text and not text.endswith("\n") and not as_json:
            print(flush=True)
    if ending is None:
        raise Error("The text was cut short.")
    reason, prompt, generated = ending
    pace = (generated - 1) / (times[-1] - times[0]) if generated > 1 and len(times) > 1 else None
    if as_json:
        counts = {"prompt_tokens": prompt, "generated_tokens": generated}
        speed = {"first_token_ms": 1000 * times[0], "tokens_per_second": pace}
        print_json({"text": text, "finish_reason": reason, **counts, **speed})
        return
    print(
        f"{counted(generated, 'token')} after a prompt of {prompt:,}: the first in {1000 * times[0]:,.0f} ms"
        + (f", then {pace:,.1f} tokens a second." if pace else ".")
        + (" It was cut off by --max-tokens or the context." if reason == "length" else ""),
        file=sys.stderr,
    )


def _harmless(char: str) -> str:
    return char if char in _KEPT or unicodedata.category(char) == "Zs" else printable(char)
