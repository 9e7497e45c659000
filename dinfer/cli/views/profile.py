"""A profile as people read it, from the same data as its JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

from dinfer.cli.console import print_line, print_table
from dinfer.formatting import format_bytes

_MOST_LAYERS = 20
_TIME_HEADERS = ("Mean ms", "p50 ms", "p99 ms")


def print_profile(profile: Mapping[str, Any], most_layers: int = _MOST_LAYERS) -> None:
    """`profile` is what `Profile.to_json` gives."""
    requests, partitions = profile["requests"], profile["partitions"]
    if not requests["count"]:
        print_line("No request ran during the profile.")
    else:
        print_line(f"Requests: {requests['count']}, with a mean of {requests['mean_ms']:.3f} ms.")
        if (overhead := profile["profiler_ms"] / requests["count"]) > 0.01 * requests["mean_ms"]:
            print_line(f"Each spent {overhead:.3f} ms on timing layers, which is not counted in its runs.")
        total = sum(partition["run"]["total_ms"] for partition in partitions)
        _print_partitions(partitions, total)
        if not all(partition["run"]["count"] for partition in partitions):
            print_line("Where no run is shown, requests failed before it.")
        _print_copies(profile["memcopies"])
        _print_layers(partitions, total, most_layers)
    _print_counters(profile["counters"], {worker["id"]: worker["name"] for worker in profile["workers"]})
    if any((dropped := profile["dropped"]).values()):
        print_line(f"Left out: {dropped['requests']} requests and {dropped['samples']} readings of counters.")


def _print_partitions(partitions: Sequence[Mapping[str, Any]], total_ms: float) -> None:
    _print_section(
        ("Partition", "Backend", "Runs", *_TIME_HEADERS, "Share", "Queued ms"),
        [
            (
                each["index"],
                each["backend"],
                each["run"]["count"],
                *_times(each["run"]),
                _share(each["run"], total_ms),
                _ms(each["queue"]["mean_ms"]),
            )
            for each in partitions
        ],
    )


def _print_copies(copies: Sequence[Mapping[str, Any]]) -> None:
    """In one process, the model's own inputs and outputs are only handed over."""
    _print_section(
        ("MemCopy", "Way", "Mean size", *_TIME_HEADERS, "Tensor"),
        [
            (
                " -> ".join(
                    "caller" if each[end] is None else str(each[end]) for end in ("source", "destination")
                ),
                each["way"].replace("_", " "),
                format_bytes(each["total_bytes"] / each["time"]["count"]),
                *_times(each["time"]),
                each["tensor"],
            )
            for each in copies
            if each["way"] != "local" or None not in (each["source"], each["destination"])
        ],
    )


def _print_layers(partitions: Sequence[Mapping[str, Any]], total_ms: float, most: int) -> None:
    layers = [(partition["index"], layer) for partition in partitions for layer in partition["layers"]]
    layers.sort(key=lambda entry: -entry[1]["time"]["total_ms"])
    _print_section(
        ("Partition", "Operator", *_TIME_HEADERS, "Share", "Layer"),
        [
            (index, layer["op"], *_times(layer["time"]), _share(layer["time"], total_ms), layer["name"])
            for index, layer in layers[:most]
        ],
    )
    if len(layers) > most:
        print_line(f"These are the slowest {most} of {len(layers)} layers. The JSON has them all.")


def _print_counters(counters: Sequence[Mapping[str, Any]], names: Mapping[str, str]) -> None:
    def reading(counter: Mapping[str, Any], place: int) -> str:
        values = counter["samples"][place]["values"]
        return " ".join(
            "-" if each is None else f"{round(each * counter['multiplier'], 3):.15g}" for each in values
        )

    _print_section(
        ("Worker", "Counter", "Unit", "Readings", "First", "Last"),
        [
            (
                names[each["worker"]],
                f"{each['category']}: {each['name']}",
                each["unit"],
                len(each["samples"]),
                reading(each, 0),
                reading(each, -1),
            )
            for each in counters
            if each["samples"]
        ],
    )


def _print_section(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print_line()
        print_table(headers, rows)


def _times(times: Mapping[str, Any]) -> list[str]:
    return [_ms(times[key]) for key in ("mean_ms", "p50_ms", "p99_ms")]


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _share(times: Mapping[str, Any], total_ms: float) -> str:
    return f"{times['total_ms'] / total_ms:.1%}" if total_ms else "-"
