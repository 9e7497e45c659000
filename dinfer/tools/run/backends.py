"""Backends as Arm NN's scripts name them, less those that this machine lacks."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dinfer.backend.registry import BackendChoice, check_installed, installed, parse_choices
from dinfer.compiler.planner.lineup import AUTO
from dinfer.errors import BackendError, UsageError, brief, listing
from dinfer.ir.dialects import get_dialect
from dinfer.ir.graph import Graph

_ARM_NN_NAMES = {"CpuRef": "reference", "GpuAcc": "cuda", "TosaRef": "tosa"}
_OWN_ENGINE = "CpuAcc"
_ALWAYS_PRESENT = ("litert", "onnxruntime", "reference")  # so they are not imported just to be asked

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """As `dinfer.load` takes them."""

    backends: list[str]
    options: dict[str, str]


def select_backends(
    graph: Graph,
    lists: Sequence[Sequence[str]],
    options: Mapping[str, str],
    remote: Collection[str] = (),
    devices_are_here: bool = True,
) -> list[Selection]:
    """For each list of names, as -c and -B give them. An option goes to each list that has its backend."""
    names = _ARM_NN_NAMES | {_OWN_ENGINE: get_dialect(graph.dialect).engine}
    options = {_renamed(key, ".", names): value for key, value in options.items()}
    known = {*names.values(), *remote, AUTO}
    wanted = [parse_choices(_entries(entries, names)) for entries in lists]
    everything = [choice for choices in wanted for choice in choices]
    check_installed(dict.fromkeys(c.kind for c in everything if c.kind not in known and c.name not in remote))
    if stray := options.keys() - _options_for(everything, options).keys():
        backends = listing(dict.fromkeys(choice.name for choice in everything))
        raise UsageError(f"The option {min(stray)!r} must be BACKEND.KEY, for one of {backends}.")

    selections = []
    for choices in wanted:
        absent = {
            choice.name: reason
            for choice in _with_options(choices, options)
            if choice.name not in remote and (reason := _absence(choice, devices_are_here))
        }
        said = {name: f"{_with_arm_nn_name(name)} is absent: {reason}" for name, reason in absent.items()}
        if len(absent) == len(choices):
            raise BackendError(f"No backend is left. {'; '.join(said.values())}. Add one, such as CpuAcc.")
        for text in said.values():
            _log.warning("%s. It is skipped.", text)
        present = [choice for choice in choices if choice.name not in absent]
        selections.append(Selection(list(map(_entry, present)), _options_for(present, options)))
    return selections


def _entries(entries: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """CpuAcc and the engine's own name may both be there, and are one backend."""
    parts = [part.strip().rpartition("=") for entry in entries for part in entry.split(",")]
    return list(dict.fromkeys(name + equals + names.get(kind, kind) for name, equals, kind in parts))


def _entry(choice: BackendChoice) -> str:
    return choice.kind if choice.name == choice.kind else f"{choice.name}={choice.kind}"


def _renamed(text: str, separator: str, names: Mapping[str, str]) -> str:
    first, found, rest = text.partition(separator)
    return names.get(first, first) + found + rest


def _with_options(choices: Sequence[BackendChoice], options: Mapping[str, str]) -> list[BackendChoice]:
    named = [choice for choice in choices if choice.name != AUTO]
    return parse_choices(list(map(_entry, named)), _options_for(named, options)) if named else []


def _options_for(choices: Sequence[BackendChoice], options: Mapping[str, str]) -> dict[str, str]:
    prefixes = {name for choice in choices for name in (choice.name, choice.kind)}
    return {key: value for key, value in options.items() if prefixes & {key.partition(".")[0], AUTO}}


def _absence(choice: BackendChoice, devices_are_here: bool) -> str | None:
    if choice.kind not in installed():
        return "it is not installed"
    try:
        if devices_are_here and choice.kind not in _ALWAYS_PRESENT:
            choice.create().device()
    except UsageError:
        raise
    except Exception as error:
        return brief(error, 300).rstrip(".")
    return None


def _with_arm_nn_name(name: str) -> str:
    return "The backend " + repr(name) + "".join(f" ({k})" for k, own in _ARM_NN_NAMES.items() if own == name)
