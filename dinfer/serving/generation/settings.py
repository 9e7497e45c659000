"""What a request may ask of its text, in any protocol."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from dinfer.errors import InputError, brief
from dinfer.serving.generation.scheduler import Sampling

# Each token's text is compared with them all, while other streams wait.
_MOST_STOPS, _LONGEST_STOP = 32, 256

_HARMLESS = frozenset(
    "user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention "
    "parallel_tool_calls".split()
)
# These are not supported, but with such a value they ask for nothing.
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
}


class Settings(NamedTuple):
    max_tokens: int | None
    """With None, as many as the context has room for."""
    sampling: Sampling
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False


def read_settings(given: Mapping[str, Any]) -> Settings:
    """The defaults are OpenAI's. Any other key that could change the answer is an error."""
    fields = without_nulls(given)
    settings = Settings(
        _whole(fields, "max_tokens", 1),
        Sampling(_real(fields, "temperature", 2), _real(fields, "top_p", 1), _seed(fields)),
        _stops(fields.pop("stop", [])),
        take_flag(fields, "ignore_eos"),
    )
    for key, value in fields.items():
        if key not in _HARMLESS and not any(_is_same(value, each) for each in _NEUTRAL.get(key, ())):
            raise InputError(f"The parameter {key[:80]!r} is not supported, but is {_shown(value)}.")
    return settings


def read_object(what: str, text: str) -> dict[str, Any]:
    """A null is as if it were not there."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {brief(error, 200)}.") from None
    if not isinstance(fields, dict):
        raise InputError(f"{what} must be a JSON object, not {_shown(fields)}.")
    return without_nulls(fields)


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def take_flag(fields: dict[str, Any], key: str, default: bool = False) -> bool:
    if type(value := fields.pop(key, default)) is not bool:
        raise unsuited(key, "true or false", value)
    return value


def checked_text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise unsuited(key, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{key!r} is not valid Unicode.") from None
    return value


def unsuited(key: str, expected: str, value: Any) -> InputError:
    return InputError(f"{key!r} must be {expected}, not {_shown(value)}.")


def _shown(value: Any) -> str:
    if value and isinstance(value, list | dict):
        return f"a list of {len(value)}" if isinstance(value, list) else "such an object"
    return "null" if value is None else brief(repr(value[:80] if isinstance(value, str) else value), 80)


def _is_same(value: Any, neutral: Any) -> bool:
    """In Python 0 is False, but `logprobs: 0` asks for them."""
    return bool(value == neutral) and isinstance(value, bool) == isinstance(neutral, bool)


def _whole(fields: dict[str, Any], key: str, least: int) -> int | None:
    value = fields.pop(key, None)
    if value is not None and (type(value) is not int or value < least):
        raise unsuited(key, f"a whole number of {least} or more", value)
    return value


def _seed(fields: dict[str, Any]) -> int | None:
    """`random` would take a seed and its negative to be the same."""
    seed = _whole(fields, "seed", -(2**63))
    return seed and seed % 2**64


def _real(fields: dict[str, Any], key: str, most: int) -> float:
    value = fields.pop(key, 1)
    if type(value) not in (int, float) or not 0 <= value <= most:
        raise unsuited(key, f"a number from 0 to {most}", value)
    return float(value)


def _stops(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, list) or len(stops) > _MOST_STOPS:
        raise unsuited("stop", f"a string or a list of up to {_MOST_STOPS}", given)
    for stop in stops:
        if not 0 < len(checked_text("stop", stop)) <= _LONGEST_STOP:
            raise InputError(f"A 'stop' must have from 1 to {_LONGEST_STOP} characters, not {len(stop)}.")
    return tuple(stops)
