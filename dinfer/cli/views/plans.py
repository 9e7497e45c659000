"""Plans and statuses as people read them, from the same data as `--json` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from dinfer.cli.console import print_line, print_table
from dinfer.formatting import counted, format_bytes

_MEM_COPY = "dinfer.MemCopy"
_MOST_SHOWN = 5


def print_plan(plan: Mapping[str, Any], every_layer: bool = False) -> None:
    partitions = plan["partitions"]
    rows = []
    for index, partition in enumerate(partitions):
        ops = Counter(
            layer["op"].partition(".")[2] for layer in partition["layers"] if layer["op"] != _MEM_COPY
        )
        common = ", ".join(f"{count} {op}" for op, count in ops.most_common(3)) + (
            ", ..." if len(ops) > 3 else ""
        )
        share = f"{plan['stages'][partition['stage']]['cost_share']:.0%}"
        weights = format_bytes(partition["weight_bytes"])
        rows.append((index, partition["stage"], share, partition["backend"], ops.total(), weights, common))
    print_table(("Partition", "Stage", "Stage's cost", "Backend", "Layers", "Weights", "Operators"), rows)

    layers = [(index, layer) for index, partition in enumerate(partitions) for layer in partition["layers"]]
    if copies := [(index, layer) for index, layer in layers if layer["op"] == _MEM_COPY]:
        print_line()
        print_table(
            ("MemCopy", "Typical size", "Tensor"),
            (
                (f"{copy['source']} -> {index}", format_bytes(copy["bytes"]), copy["name"])
                for index, copy in copies
            ),
        )
    if plan["generation"]:
        _print_cache(plan["generation"], plan["stages"])
    if plan["rewrites"]:
        print_line()
        print_table(
            ("Rewrite", "Layers", "Such as"),
            ((entry["rewrite"], len(entry["layers"]), entry["layers"][0]) for entry in plan["rewrites"]),
        )
    if every_layer:
        print_line()
        print_table(
            ("Partition", "Layer", "Operator", "Made from", "Refused by"),
            (
                (
                    index,
                    layer["name"],
                    layer["op"],
                    ", ".join(layer.get("origins", ())),
                    "; ".join(map(": ".join, layer.get("refusals", {}).items())),
                )
                for index, layer in layers
            ),
        )
    else:
        _print_refusals([layer for _, layer in layers])
    for note in plan["notes"]:
        print_line()
        print_line(note)


def _print_cache(generation: Mapping[str, Any], stages: list[Mapping[str, Any]]) -> None:
    print_line()
    print_table(
        ("Stage", "Cache", "Memory in all"),
        (
            (index, format_bytes(stage["cache_bytes"]), format_bytes(stage["memory_bytes"]))
            for index, stage in enumerate(stages)
        ),
    )
    streams, tokens = counted(generation["max_streams"], "stream"), generation["max_context"]
    how = (
        "is updated in place"
        if generation["in_place"]
        else "is copied by each step, which needs room for it twice"
    )
    print_line(f"The cache holds {streams} of {tokens:,} tokens for each gateway, and {how}.")


def _print_refusals(layers: list[Mapping[str, Any]]) -> None:
    grouped: dict[str, dict[str, list[str]]] = {}
    for layer in layers:
        for backend, reason in layer.get("refusals", {}).items():
            grouped.setdefault(backend, {}).setdefault(reason, []).append(layer["name"])
    rows = []
    for backend, reasons in grouped.items():
        ranked = sorted(reasons.items(), key=lambda entry: -len(entry[1]))
        rows += [(backend, len(names), names[0], reason) for reason, names in ranked[:_MOST_SHOWN]]
        if rest := sum(len(names) for _, names in ranked[_MOST_SHOWN:]):
            rows.append((backend, rest, "", "other reasons, which --layers lists"))
    if rows:
        print_line()
        print_table(("Refused by", "Layers", "Such as", "Reason"), rows)


def print_status(status: Mapping[str, Any]) -> None:
    models = sorted(status["models"], key=lambda model: model["name"])
    print_table(
        ("Model", "Version", "State", "Stages (replicas)", "Batching", "Answered", "Failed", "Sequences"),
        map(_model_row, models),
    )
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
        ("Worker", "Backend", "Host", "PID", "State", "Partitions", "Queued", "Live handles"),
        (
            (
                worker["address"],
                worker["backend"],
                worker["host"],
                worker["pid"],
                _worker_state(worker),
                _partitions(worker),
                worker["queued"],
                worker["live_handles"],
            )
            for worker in status["workers"]
        ),
    )
    troubles = [
        f"{model['name']} {model['version']}".rstrip() + f": {model['problem']}"
        for model in status["models"]
        if model["problem"] and model["state"] != "unloaded"
    ]
    troubles += [
        f"Degraded: partition {partition['index']} of {partition['model']} on {worker['address']} "
        f"runs on {degraded['backend']}, since {degraded['reason']}"
        for worker in status["workers"]
        for partition in worker["partitions"]
        if (degraded := partition["degraded"])
    ]
    notes = {f"{model['name']}: {note}": None for model in status["models"] for note in model["notes"]}
    for line in ["", *troubles, *notes] if troubles or notes else ():
        print_line(line)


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
    return *row, stages, batching, model["succeeded"], model["failed"], model["sequences"]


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
