"""A report as JSON. Its figures are for readers; merging needs only `settings` and `shards`."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, TypeVar

from dinfer.errors import Error, brief
from dinfer.tools.loadtest.latencies import Latencies
from dinfer.tools.loadtest.measurement import Measurement, Moment, Window
from dinfer.tools.loadtest.report import Report, Shard
from dinfer.tools.loadtest.settings import Settings
from dinfer.tools.loadtest.summary import Summary
from dinfer.tools.loadtest.verdict import Verdict

FORMAT, VERSION = "dinfer-loadtest", 1

_OPENING = re.compile(rf'\{{\s*"format"\s*:\s*"{FORMAT}"')

Kind = TypeVar("Kind")


def report_as_json(summary: Summary, verdict: Verdict) -> str:
    """On one line, so that it can be found among the lines of a log."""
    return json.dumps(
        {
            "format": FORMAT,
            "version": VERSION,
            **summary.as_json(),
            "passed": not verdict.failures,
            **asdict(verdict),
            "settings": asdict(summary.settings),
            "shards": [
                vars(shard) | {"steps": list(map(_step_as_json, shard.steps))} for shard in summary.shards
            ],
        }
    )


def _step_as_json(step: Measurement) -> dict[str, Any]:
    rows = [
        [index, each.answers, each.errors, each.timed, round(each.total_ms, 3), round(each.longest_ms, 3)]
        for index, each in step.timeline.items()
    ]
    return vars(step) | {"timeline": rows}


def reports_in(text: str, source: str) -> Iterator[Report]:
    """The text is one report, or a log that has any number among its lines, with or without prefixes."""
    try:
        for found in _objects_in(text):
            if found["version"] != VERSION:
                raise Error(
                    f"{source} has a report of format version {brief(repr(found['version']), 20)}, "
                    f"but this dinfer reads version {VERSION}."
                )
            yield Report(_settings(found["settings"]), tuple(map(_shard, found["shards"])))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else brief(error, 200)
        raise Error(f"{source} has a report that is damaged or cut short ({problem}).") from error


def _objects_in(text: str) -> list[Any]:
    found = [json.JSONDecoder().raw_decode(text, match.start())[0] for match in _OPENING.finditer(text)]
    if found or FORMAT not in text:
        return found
    try:  # a tool may have sorted the keys
        whole = json.loads(text)
    except ValueError:
        return []
    return [whole] if isinstance(whole, dict) and whole.get("format") == FORMAT else []


def _settings(fields: Any) -> Settings:
    if fields["mode"] not in ("closed", "constant", "poisson"):
        raise ValueError(f"the mode {fields['mode']!r} is unknown")
    return Settings(
        url=_typed(fields["url"], str),
        model=_typed(fields["model"], str),
        model_version=_typed(fields["model_version"], str),
        inputs=tuple(_typed(text, str) for text in fields["inputs"]),
        checked=_typed(fields["checked"], bool),
        mode=fields["mode"],
        levels=tuple(map(_amount, fields["levels"])),
        duration=_amount(fields["duration"]),
        warmup=_amount(fields["warmup"]),
        timeout=_amount(fields["timeout"]),
    )


def _shard(fields: Any) -> Shard:
    return Shard(
        id=_typed(fields["id"], str),
        host=_typed(fields["host"], str),
        interrupted=_typed(fields["interrupted"], bool),
        steps=tuple(map(_step, fields["steps"])),
    )


def _step(fields: Any) -> Measurement:
    return Measurement(
        windows=tuple(map(_window, fields["windows"])),
        succeeded=_count(fields["succeeded"]),
        errors={status: _count(count) for status, count in fields["errors"].items()},
        error_examples={status: _typed(text, str) for status, text in fields["error_examples"].items()},
        histogram=Latencies([fields["histogram"]]).encode(),
        timeline={
            _count(index): Moment(
                _count(answers), _count(errors), _count(timed), _amount(total), _amount(most)
            )
            for index, answers, errors, timed, total, most in fields["timeline"]
        },
        held_back=_count(fields["held_back"]),
        cpu_share=_amount(fields["cpu_share"]),
        lag_ms=_amount(fields["lag_ms"]),
    )


def _window(pair: Any) -> Window:
    start, end = map(_amount, pair)
    if end <= start:
        raise ValueError("a step ends before it starts")
    return start, end


def _typed(value: Any, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


def _amount(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value) or value < 0:
        raise ValueError(f"{value!r} is not a number of 0 or more")
    return value


def _count(value: Any) -> int:
    return _typed(_amount(value), int)
