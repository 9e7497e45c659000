"""dinfer beside the bare engine, Triton and Ray Serve. Run it on an idle machine, after `make peers`.

    python benchmarks/peers.py --json peers.json --plot docs/images/peers.svg
    python benchmarks/peers.py --models mlperf_vww_int8 --contenders dinfer triton --rounds 5
    python benchmarks/peers.py --from-json peers.json --plot docs/images/peers.svg

It needs DINFER_CORPUS for every model but MiniLM. It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from contenders import bare, dinfer_serve, models, ray_serve, triton
from contenders.contender import Contender
from contenders.figures import DINFER, ENGINE, LABELS, RAY_SERVE, TRITON, TRITON_BATCHED, TUNED, Figures, Turn
from contenders.machine import describe_machine
from contenders.models import Model
from contenders.plot import draw
from contenders.processes import clean_up_on_sigterm
from contenders.tables import markdown, verdicts

from dinfer.machine import available_cores

# An idle Ray uses CPU time, and a suspended one takes its processes for dead. So no group has two.
PAIRINGS = ((ENGINE, TRITON, DINFER), (TRITON_BATCHED, TUNED))
LATENCY_SHARE = 0.5  # a median settles sooner than a rate


class Group(NamedTuple):
    """Contenders that are up at the same time, and take turns."""

    contenders: Sequence[str]
    models: Sequence[Model]
    rounds: int


def groups(chosen: Sequence[str], all_models: Sequence[Model], rounds: int, alone: bool) -> Iterator[Group]:
    """Ray Serve is the busiest when idle, so it is always alone. Its rounds are spread over the run."""
    serve_places = [each * len(all_models) // rounds for each in range(rounds)] if RAY_SERVE in chosen else []
    for place, model in enumerate(all_models):
        for pairing in PAIRINGS:
            names = [name for name in pairing if name in chosen]
            if alone:
                yield from (Group([name], [model], 1) for name in turn_order(names, rounds))
            elif names:
                yield Group(names, [model], rounds)
        yield from [Group([RAY_SERVE], all_models, 1)] * serve_places.count(place)


def turn_order(names: Sequence[str], rounds: int) -> list[str]:
    """There and back, so that a drift in the machine's speed favours nobody."""
    return [name for each in range(rounds) for name in (reversed(names) if each % 2 else names)]


def run_group(group: Group, seconds: float, cache: Path) -> Iterator[Turn]:
    starters = {
        ENGINE: bare.start,
        TRITON: triton.start,
        RAY_SERVE: ray_serve.start,
        DINFER: dinfer_serve.start,
        TRITON_BATCHED: partial(triton.start, batching=True),
        TUNED: partial(dinfer_serve.start_tuned, cache=cache),
    }
    with contextlib.ExitStack() as stack:
        # dinfer starts first, so that it tunes on a quiet machine and has settled by the first turn.
        up = {name: stack.enter_context(starters[name](group.models)) for name in reversed(group.contenders)}
        for model in group.models:
            choices = {name: contender.prepare(model) for name, contender in up.items()}
            for name in turn_order(group.contenders, group.rounds):
                yield take_turn(name, up, model, seconds, choices[name])


def take_turn(name: str, up: Mapping[str, Contender], model: Model, seconds: float, choice: str) -> Turn:
    def others_cpu_seconds() -> float:
        return sum(contender.cpu_seconds() for other, contender in up.items() if other != name)

    start, before = time.monotonic(), others_cpu_seconds()
    loaded = up[name].throughput(model, seconds)
    taken = (others_cpu_seconds() - before) / (time.monotonic() - start) / available_cores()
    is_for_throughput = name in (TRITON_BATCHED, TUNED)
    latency = None if is_for_throughput else up[name].latency(model, seconds * LATENCY_SHARE).median_ms
    return Turn(model.name, name, loaded.requests_per_second, latency, loaded.cpu_ms, taken, choice)


def measure(flags: argparse.Namespace) -> Figures:
    start, turns = time.monotonic(), []
    chosen_models = [models.find(name) for name in dict.fromkeys(flags.models)]
    with tempfile.TemporaryDirectory() as cache:  # so that no plan is left from other code
        for group in groups(flags.contenders, chosen_models, flags.rounds, flags.alone):
            for turn in run_group(group, flags.seconds, Path(cache)):
                turns.append(turn)
                what = f"{turn.model}, {turn.contender}: {turn.requests_per_second:,.0f} a second"
                print(f"{time.monotonic() - start:4.0f} s  {what}", file=sys.stderr)
    return Figures(f"{describe_machine()} Rounds: {flags.rounds}, of {flags.seconds:g} s.", turns)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = (*models.IN_THE_MEANS, *models.OTHERS)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--contenders", nargs="+", choices=list(LABELS), default=list(LABELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of load in each turn")
    parser.add_argument("--alone", action="store_true", help="start each anew for its turn, with no other up")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures")
    parser.add_argument("--from-json", type=Path, metavar="FILE", help="report saved figures")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    flags = parser.parse_args()
    if flags.rounds < 1 or flags.seconds <= 0:
        parser.error("--rounds and --seconds must be above 0")
    if flags.plot and flags.plot.suffix != ".svg":
        parser.error("--plot draws an .svg file")
    return flags


def main() -> None:
    flags = parse_flags()
    clean_up_on_sigterm()
    if flags.from_json:
        saved = json.loads(flags.from_json.read_text())
        figures = Figures(saved["setting"], [Turn(**turn) for turn in saved["turns"]])
    else:
        figures = measure(flags)
    print(markdown(figures))
    if flags.json:
        flags.json.write_text(json.dumps(asdict(figures), indent=1) + "\n")
    if flags.plot:
        flags.plot.write_text(draw(figures))
    sys.exit(not all(verdict.is_met for verdict in verdicts(figures)))


if __name__ == "__main__":
    main()
