"""A server's status as people read it, from the same data as `--json` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from dinfer.cli.console import print_line, print_table
from dinfer.formatting import counted, format_bytes

_EVENTS_SHOWN = 10
_HASH_DIGITS = 12


def print_status(status: Mapping[str, Any]) -> None:
    models = sorted(status["models"], key=lambda model: model["name"])
    print_table(
        (
            "Model",
            "Version",
            "State",
            "Stages (replicas)",
            "Batching",
            "Answered",
            "Failed",
            "Error rate",
            "Sequences",
        ),
        [*map(_model_row, models), *map(_removed_row, status["removed"])],
    )
    print_line()
    if versions := [_version_row(model) for model in (*models, *status["removed"]) if model["loaded_at"]]:
        print_table(("Model", "Version", "SHA-256", "Loaded", "Took"), versions)
        print_line()
    if steps := [row for model in models for row in _step_rows(model)]:
        print_table(("Ensemble", "Step", "Model", "Reads", "Writes", "Runs", "Mean time"), steps)
        print_line()
    if streams := [_streams_row(model) for model in models if model["generation"]]:
        print_table(
            ("Language model", "Context", "Streams", "Waiting", "Cache", "Tokens", "First token", "Tokens/s"),
            streams,
        )
        print_line()
    print_table(
        (
            "Worker",
            "Backend",
            "Host",
            "PID",
            "State",
            "CPU",
            "Memory",
            "Partitions",
            "Queued",
            "Live handles",
        ),
        (
            (
                worker["address"],
                worker["backend"],
                worker["host"],
                worker["pid"],
                _worker_state(worker),
                f"{worker['cpu_percent']:.0f}%" if worker["reachable"] else "",
                format_bytes(worker["memory_bytes"]) if worker["reachable"] else "",
                _partitions(worker),
                worker["queued"],
                worker["live_handles"],
            )
            for worker in status["workers"]
        ),
    )
    if events := status["events"][-_EVENTS_SHOWN:]:
        print_line()
        print_table(("Time", "Event"), ((event["time"], event["text"]) for event in events))
    notes = {f"{m['name']}: {note}": None for m in models for note in (*m["notes"], *m["plan_notes"])}
    errors = [
        "{name} {version} last failed at {time} with {status}. {text}".format_map(model | last).rstrip()
        for model in (*models, *status["removed"])
        if (last := model["last_error"]) and model.get("state") != "failing"
    ]
    for lines in filter(None, ([*notes, *errors], problem_lines(status))):
        for line in ("", *lines):
            print_line(line)


def problem_lines(status: Mapping[str, Any]) -> list[str]:
    return [f"{problem['subject']}: {problem['text']}" for problem in status["problems"]]


def _version_row(model: Mapping[str, Any]) -> tuple[object, ...]:
    digest, seconds = (model["sha256"] or "")[:_HASH_DIGITS], f"{model['load_seconds']:,.1f} s"
    return model["name"], model["version"], digest, model["loaded_at"], seconds


def _removed_row(model: Mapping[str, Any]) -> tuple[object, ...]:
    return model["name"], model["version"], "removed", "", "", model["succeeded"], model["failed"]


def _model_row(model: Mapping[str, Any]) -> tuple[object, ...]:
    row = model["name"], model["version"], model["state"]
    if model["state"] in ("failed", "unloaded"):
        return row
    stages = ", ".join(f"{stage['backend']} ({len(stage['workers'])})" for stage in model["stages"])
    batching = f"up to {model['max_batch']}" if model["max_batch"] else "off"
    if model["steps"]:
        stages, batching = f"ensemble of {counted(len(model['steps']), 'step')}", "by its steps"
    if model["generation"]:
        batching = "by token"
    rate = f"{model['error_rate']:.1%}"
    return *row, stages, batching, model["succeeded"], model["failed"], rate, model["sequences"]


def _streams_row(model: Mapping[str, Any]) -> tuple[object, ...]:
    streams = model["generation"]
    first, pace = streams["mean_first_token_seconds"], streams["mean_tokens_per_second"]
    return (
        f"{model['name']} {model['version']}",
        streams["max_context"],
        f"{streams['running']} of {streams['max_streams']}",
        streams["waiting"],
        format_bytes(streams["cached_bytes"]),
        f"{streams['prompt_tokens']:,} in, {streams['generated_tokens']:,} out",
        f"{1000 * first:,.0f} ms" if first else "",
        f"{pace:,.1f}" if pace else "",
    )


def _step_rows(model: Mapping[str, Any]) -> Iterator[tuple[object, ...]]:
    for place, step in enumerate(model["steps"], 1):
        yield (
            f"{model['name']} {model['version']}" if place == 1 else "",
            place,
            f"{step['model']} {step['version']}".rstrip(),
            ", ".join(step["inputs"]),
            ", ".join(step["outputs"]),
            step["runs"],
            "" if step["mean_ms"] is None else f"{step['mean_ms']:,.2f} ms",
        )


def _worker_state(worker: Mapping[str, Any]) -> str:
    if not worker["reachable"]:
        return "unreachable"
    return "degraded" if any(partition["degraded"] for partition in worker["partitions"]) else "up"


def _partitions(worker: Mapping[str, Any]) -> str:
    by_model: dict[str, list[str]] = {}
    for partition in worker["partitions"]:
        by_model.setdefault(partition["model"], []).append(str(partition["index"]))
    return "; ".join(f"{model}: {', '.join(indices)}" for model, indices in by_model.items())
