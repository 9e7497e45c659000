"""The options of one model."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dinfer.options import kinds
from dinfer.options.declaring import Group, Section, option


@dataclass(frozen=True, kw_only=True)
class BackendOptions(Group):
    SECTION = Section.PLANNING

    backends: str | Sequence[str] | None = option(
        None,
        kinds.NAMES,
        "Backends in order of preference, or auto to measure them. NAME=BACKEND names an instance.",
        flags="-c --compute",
        unset="the format's engine, then reference",
        section=Section.COMMON,
        in_saved_plan=True,
    )
    stages: int | None = option(
        None,
        kinds.COUNT,
        "Cut the model into this many stages of similar cost.",
        section=Section.COMMON,
        in_saved_plan=True,
    )
    threads: int | None = option(
        None,
        kinds.SMALL_COUNT,
        "Threads for each engine.",
        unset="all cores, which an embedded Ray's workers divide, and on a cluster 1",
        section=Section.WORKERS,
    )
    shapes: Mapping[str, Sequence[int]] | None = option(
        None,
        kinds.SHAPES,
        "Typical shapes of inputs that have free dimensions.",
        flags="--shape",
        in_saved_plan=True,
    )
    options: Mapping[str, Any] | None = option(
        None, kinds.BACKEND_OPTIONS, "Set an option of a backend.", flags="-O --option", in_saved_plan=True
    )
    fallback: bool = option(
        True, kinds.SWITCH, "A backend's failure is an error; its layers do not move to the next."
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Group):
    SECTION = Section.PLANNING

    optimize: bool = option(True, kinds.SWITCH, "Leave the layers as the model has them.", in_saved_plan=True)
    fp16: bool = option(
        False, kinds.SWITCH, "Reduce float32 to float16, which changes answers.", in_saved_plan=True
    )


@dataclass(frozen=True, kw_only=True)
class PartitionOptions(Group):
    SECTION = Section.PLANNING

    pins: Mapping[str, str] | None = option(
        None,
        kinds.PINS,
        "Tie layers to a backend, by a pattern for their names or operators.",
        flags="--pin",
        in_saved_plan=True,
    )
    keep_slivers: bool = option(
        False,
        kinds.SWITCH,
        "Keep partitions whose boundaries cost more time than they save.",
        in_saved_plan=True,
    )
    max_partitions: int | None = option(
        None, kinds.COUNT, "Merge partitions down to this many.", in_saved_plan=True
    )


@dataclass(frozen=True, kw_only=True)
class TuningOptions(Group):
    SECTION = Section.TUNING

    goal: str | None = option(
        None,
        kinds.one_of("latency", "throughput"),
        "Measure, and plan for latency or throughput.",
        in_saved_plan=True,
    )
    tune_seconds: float = option(
        20.0,
        kinds.number("a finite number of seconds, 0 or more", lambda seconds: 0 <= seconds < math.inf),
        "The time that measuring may take.",
    )
    samples: Sequence[Mapping[str, Any]] = option(
        (), kinds.SAMPLES, "Real inputs, each as for `Model.run`, to measure and check candidates on."
    )
    tolerance: float | None = option(
        None,
        kinds.number("a finite number of 0 or more", lambda share: 0 <= share < math.inf, "SHARE"),
        "Let auto accept errors up to this share of an output's peak.",
    )


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Group):
    """They decide which graph the other options apply to."""

    SECTION = Section.PLANNING

    signature: str | None = option(
        None,
        kinds.NAME,
        "One of a TFLite file's signatures.",
        unset="its first, and a server has the others as NAME.SIGNATURE",
    )
    plan: str | os.PathLike[str] | None = option(None, kinds.FILE, "Use a plan from `dinfer plan --out`.")


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Group):
    SECTION = Section.WORKERS

    worker_memory: int | None = option(
        None, kinds.SIZE, "Cut the model so that no worker needs more.", unset="what workers report"
    )


@dataclass(frozen=True, kw_only=True)
class ReplicaOptions(Group):
    SECTION = Section.WORKERS

    replicas: int | tuple[int, int] | None = option(
        None,
        kinds.COUNT_OR_RANGE,
        "Workers for each stage; a range scales with the load.",
        unset="enough to fill an embedded Ray's cores, and elsewhere 1",
        section=Section.COMMON,
    )
    resources: Mapping[str, float] | None = option(
        None,
        kinds.RESOURCES,
        "What each worker of a backend, or each gateway, asks Ray for.",
        flags="--resource",
    )
    environment: str | None = option(
        None, kinds.IDENTIFIER, "The Python environment that runs a model.py.", unset="the worker's own"
    )


@dataclass(frozen=True, kw_only=True)
class SchedulingOptions(Group):
    SECTION = Section.SCHEDULING

    max_batch: int | None = option(
        None,
        kinds.SMALL_COUNT,
        "Join waiting requests into batches of up to this many rows.",
        unset="no batching, or what auto finds best",
        section=Section.COMMON,
    )
    batch_delay: float = option(
        0.0,
        kinds.number("from 0 to a million seconds", lambda seconds: 0 <= seconds < 1e6),
        "The seconds that a request may wait for others, even while a worker is idle.",
    )
    sequence_timeout: float = option(
        60.0,
        kinds.number("over 0 and under 1e13 seconds", lambda seconds: 0 < seconds < 1e13),
        "The seconds after which an idle sequence ends.",
    )
    max_sequences: int = option(1024, kinds.COUNT, "The most sequences that a model may have.")


USUAL_CONTEXT = 4096


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Group):
    SECTION = Section.GENERATION

    generate: bool = option(
        False, kinds.SWITCH, "Generate text with an ONNX decoder, whose tokenizer and configs are beside it."
    )
    max_context: int | None = option(
        None,
        kinds.SMALL_COUNT,
        "The most tokens of a stream, with its prompt.",
        unset=f"the model's own, up to {USUAL_CONTEXT}",
    )
    max_streams: int = option(
        8,
        kinds.count(4096),
        "The most texts that each gateway generates at once. Others wait.",
    )


# A dataclass lists the fields of its last base first.


@dataclass(frozen=True, kw_only=True)
class LoadOptions(SelectionOptions, TuningOptions, PartitionOptions, OptimizerOptions, BackendOptions):
    """The arguments of `dinfer.load`."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(GenerationOptions, SchedulingOptions, MemoryOptions, ReplicaOptions, LoadOptions):
    """The keys of dinfer.yaml."""
