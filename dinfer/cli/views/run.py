"""What `dinfer run` prints: lines as they come, which ExecuteNetwork's scripts can parse, or one JSON."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from dinfer.cli.console import print_json, print_line, showing_progress
from dinfer.cli.views.outputs import print_top
from dinfer.formatting import printable
from dinfer.ir.graph import Array
from dinfer.ir.tensorfiles.json_files import as_json
from dinfer.ir.tensorfiles.shapes import counted
from dinfer.ir.tensorfiles.text_writer import in_words
from dinfer.measure.verify.difference import Difference
from dinfer.tools.run.comparisons import Comparison
from dinfer.tools.run.iterations import Iteration, Timings
from dinfer.tools.tensors.outputs import Tops


class TextReport:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def notice(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def loading(self) -> AbstractContextManager[None]:
        return showing_progress("dinfer.measure.tuning")

    def loaded(self, model: str, backends: Sequence[str], ms: float) -> None:
        print_line(f"Load time: {ms:.2f} ms ({', '.join(backends) or 'no layers'})")

    def ran(self, iteration: Iteration, arrays: Mapping[str, Array], tops: Tops) -> None:
        for name, array in arrays.items():
            if name in tops:
                print_top(name, tops[name])
            elif not self._quiet:
                sys.stdout.write(f"{printable(name)}: ")
                sys.stdout.writelines(in_words(array))
                print()
        print_line(f"Inference time: {iteration.ms:.3f} ms")

    def timed(self, timings: Timings) -> None:
        if len(timings.ms) > 1:
            figures = ", ".join(f"{name} {ms:.3f}" for name, ms in timings.latency().items())
            print_line(
                f"Latency of {len(timings.ms):,} runs in ms: {figures}; {timings.per_second():.1f} a second"
            )

    def compared(self, comparison: Comparison) -> None:
        print_line(f"Against {comparison.against}:")
        for finding in comparison.worst.values():
            found = finding.difference
            detail = ""
            if found.differing and not found.mismatch:
                cosine = "" if found.cosine is None else f", cosine {found.cosine:.6f}"
                detail = f" at {list(found.index or ())}, RMSE {found.rmse:.3g}{cosine}"
            verdict = "passed" if finding.passed else "FAILED"
            print_line(
                f"  {finding.output}: {verdict}, {found}{detail}. Tolerance: {_allowed(comparison, found)}"
            )
            if finding.byte_rmse is not None:
                print_line(f"Byte level root mean square error: {finding.byte_rmse:g}")

    def layers(self, lines: Iterable[str]) -> None:
        for line in lines:
            print(line)

    def profiled(self, profile: Mapping[str, Any], as_json: bool, as_table: bool) -> None:
        if as_table:
            from dinfer.cli.views.profile import print_profile

            print_line()
            print_profile(profile)
        if as_json:
            print_json(profile)

    def wrote(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.notice(f"Wrote {path}")

    def finish(self, failures: Sequence[str]) -> None:
        pass


def _allowed(comparison: Comparison, found: Difference) -> str:
    tolerance = comparison.tolerance
    if found.steps is not None:
        return counted(tolerance.steps or 0, "step")
    return f"{tolerance.share_for(found):.2g} of peak + {tolerance.floor:g}" if found.epsilon else "none"


class JsonReport(TextReport):
    def __init__(self, quiet: bool) -> None:
        super().__init__(quiet)
        self._fields: dict[str, Any] = {"outputs": [], "comparisons": [], "files": []}
        self._sets_seen: set[int] = set()

    def loaded(self, model: str, backends: Sequence[str], ms: float) -> None:
        self._fields = {"model": model, "backends": backends, "load_ms": ms, **self._fields}

    def ran(self, iteration: Iteration, arrays: Mapping[str, Array], tops: Tops) -> None:
        if iteration.input_set in self._sets_seen:
            return
        self._sets_seen.add(iteration.input_set)
        for name, array in arrays.items():
            described = as_json(name, array.reshape(-1)[:0] if self._quiet else array)
            described |= {"shape": list(array.shape), "input_set": iteration.input_set}
            if self._quiet:
                del described["data"]
            self._fields["outputs"].append(described | ({"top": tops[name]} if name in tops else {}))

    def timed(self, timings: Timings) -> None:
        self._fields.update(
            times_ms=timings.ms, latency_ms=timings.latency(), runs_per_second=timings.per_second()
        )

    def compared(self, comparison: Comparison) -> None:
        self._fields["comparisons"].append(
            {
                "against": comparison.against,
                "passed": not comparison.failures,
                "outputs": [
                    finding.as_json() | {"tolerance": _allowed(comparison, finding.difference)}
                    for finding in comparison.worst.values()
                ],
            }
        )

    def layers(self, lines: Iterable[str]) -> None:
        self._fields.setdefault("layers", []).extend(map(json.loads, lines))

    def profiled(self, profile: Mapping[str, Any], as_json: bool, as_table: bool) -> None:
        self._fields["profile"] = profile

    def wrote(self, paths: Iterable[Path]) -> None:
        self._fields["files"] += map(str, paths)

    def finish(self, failures: Sequence[str]) -> None:
        print_json({**self._fields, "passed": not failures, "failures": failures}, one_line=True)
