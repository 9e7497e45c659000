"""What measuring showed, from the same data as `dinfer plan --json` prints."""

from collections.abc import Mapping
from typing import Any

from dinfer.cli.console import format_bytes, print_line, print_table


def print_findings(plan: Mapping[str, Any]) -> None:
    if (tuning := plan["tuning"]) is not None:
        print_line()
        source = "earlier, and cached" if tuning["cached"] else f"in {tuning['seconds']:.1f} s"
        print_line(f"Tuned for {tuning['goal']} {source}.")
        if candidates := sorted(
            tuning["candidates"], key=lambda c: (not c["chosen"], c["layers"] != "every layer")
        ):
            print_line()
            print_table(
                ("Candidate", "For", "Time", "Verdict"),
                (
                    (c["backends"], c["layers"], _milliseconds(c["measured_ms"]), c["verdict"])
                    for c in candidates
                ),
            )
    if plan["stages"]:
        print_line()
        print_table(
            ("Stage", "Backend", "Replicas", "Threads", "Memory", "Time", "Standalone workers"),
            (
                (
                    index,
                    stage["backend"],
                    stage["replicas"],
                    "its own" if stage["workers"] else stage["threads"],
                    format_bytes(stage["memory_bytes"]),
                    _milliseconds(stage["measured_ms"]),
                    ", ".join(stage["workers"]),
                )
                for index, stage in enumerate(plan["stages"])
            ),
        )
    if plan["predicted"] is not None:
        rows = (("This plan", plan["predicted"]), ("Plain replication", plan["plain_replication"]))
        print_line()
        print_table(
            ("Predicted", "Latency", "Requests a second"),
            (
                (
                    name,
                    _milliseconds(found["latency_ms"]),
                    f"{found['throughput']:,.{int(found['throughput'] < 100)}f}",
                )
                if found
                else (name, "does not fit a worker", "")
                for name, found in rows
            ),
        )


def _milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"
