"""Plans as people read them, from the same data as `--json` prints."""

from collections import Counter
from collections.abc import Mapping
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
