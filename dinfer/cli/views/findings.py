"""What measuring showed, from the same data as `dinfer plan --json` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from dinfer.cli.console import print_line, print_table
from dinfer.formatting import format_bytes


def print_findings(plan: Mapping[str, Any]) -> None:
    if plan["tuning"] is not None:
        _print_tuning(plan["tuning"])
    if plan["stages"]:
        _print_stages(plan["stages"])
    if plan["predicted"] is not None:
        print_line()
        print_table(
            ("Predicted", "Latency", "Requests a second"),
            [
                ("This plan", *_prediction(plan["predicted"])),
                ("Plain replication", *_prediction(plan["plain_replication"])),
            ],
        )


def _print_tuning(tuning: Mapping[str, Any]) -> None:
    print_line()
    source = "earlier, and cached" if tuning["cached"] else f"in {tuning['seconds']:.1f} s"
    print_line(f"Tuned for {tuning['goal']} {source}.")
    ranked = sorted(tuning["candidates"], key=lambda c: (not c["chosen"], c["layers"] != "every layer"))
    if ranked:
        print_line()
        print_table(
            ("Candidate", "For", "Time", "Verdict"),
            ((c["backends"], c["layers"], _milliseconds(c["measured_ms"]), c["verdict"]) for c in ranked),
        )


def _print_stages(stages: Sequence[Mapping[str, Any]]) -> None:
    columns = {
        "Stage": list(range(len(stages))),
        "Backend": [stage["backend"] for stage in stages],
        "Replicas": [stage["replicas"] for stage in stages],
        "Threads": ["" if stage["workers"] else stage["threads"] for stage in stages],
        "Memory": [format_bytes(stage["memory_bytes"]) for stage in stages],
        "Time": [_milliseconds(stage["measured_ms"]) for stage in stages],
        "Standalone workers": [", ".join(stage["workers"]) for stage in stages],
    }
    shown = {heading: cells for heading, cells in columns.items() if set(cells) != {""}}
    print_line()
    print_table(tuple(shown), zip(*shown.values(), strict=True))


def _prediction(found: Mapping[str, float] | None) -> tuple[str, str]:
    if found is None:
        return "does not fit a worker", ""
    return _milliseconds(found["latency_ms"]), f"{found['throughput']:,.{int(found['throughput'] < 100)}f}"


def _milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"
