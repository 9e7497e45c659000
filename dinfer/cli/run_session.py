"""One `dinfer run`, in its order: check and read everything, load, run, report, and only then write."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from dinfer.cli.console import showing_progress
from dinfer.cli.flags import outputs as tensor_outputs
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.cli.flags.planning import parse_pins, read_samples
from dinfer.cli.flags.run import RunFlags
from dinfer.cli.flags.shared import parse_options, parse_shapes
from dinfer.cli.views.run import JsonReport, TextReport, notice
from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.estimates.machine import available_cores
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.compiler.planner.settings import Constraints, Tuning
from dinfer.errors import Error, UsageError, listing
from dinfer.formatting import parse_size
from dinfer.ir.dialects import get_dialect, hub
from dinfer.ir.dialects.files import read_model, read_signatures, read_subgraph
from dinfer.ir.graph import Graph
from dinfer.ir.tensorfiles import check_writable, dequantize, replace_files
from dinfer.ir.tensorfiles.labels import Labels, packed_labels, read_labels
from dinfer.ir.tensorfiles.writing import Writer, tensor_writer
from dinfer.loading import pick_graph
from dinfer.measure.verify.bounds import Bounds, result_info
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.model import Model
from dinfer.runtime.telemetry.counters import check_period
from dinfer.serving.coordinator.runner import Runner, open_runner
from dinfer.tools.run.backends import Selection, select_backends
from dinfer.tools.run.comparisons import Comparison, Expected, ExpectedFiles, by_input_set
from dinfer.tools.run.iterations import Iteration, Timings, iterate

_MOST_SAMPLES = 8  # of the inputs of -d, for tuning


class Session:
    def __init__(self, flags: RunFlags) -> None:
        _check_usage(flags)
        self._flags, self._source = flags, flags.model or flags.model_path or ""
        self._name = Path(self._source).stem
        self._report = (JsonReport if flags.as_json else TextReport)(flags.quiet)
        self._bounds = Bounds(flags.tolerance, flags.tolerance_steps)
        self._output_writers: dict[Path, Writer] = {}
        self._diagnosis_writers: dict[Path, Writer] = {}

        start = time.perf_counter()
        self._asked = _settings_of(flags)
        if flags.plan_file is None:
            self._graph = _read_graph(self._source, flags)
        else:
            graphs = read_signatures(self._source)
            self._graph, self._asked = pick_graph(
                self._source, graphs, flags.signature, self._asked, flags.plan_file
            )
        self._graph, self._classes = get_dialect(self._graph.dialect).scores_as_tensors(self._graph)
        graph = self._graph
        self._read_seconds = time.perf_counter() - start
        inputs, outputs = graph.input_infos, [graph.tensors[name] for name in dict.fromkeys(graph.outputs)]
        self._outputs = tensor_flags.pick_tensors("output", outputs, flags.output_name, graph.output_aliases)
        self._files = tensor_outputs.OutputFileList("-w", flags.write, self._outputs)
        self._dot_file = self._beside_the_model(".dot") if flags.draw else None
        self._layer_file = Path(f"{self._name}.layers.jsonl") if flags.write_layers else None
        _check_targets(self._source, [*set(self._files.paths), self._dot_file, self._layer_file, flags.trace])
        self._sets = tensor_flags.input_sets(
            inputs,
            data=flags.data,
            names=flags.input_name,
            shapes=flags.input_shape,
            quantize=flags.quantize,
            scale=flags.scale,
            mean=flags.mean,
            std=flags.std,
            typical=parse_shapes(flags.shape),
            aliases=graph.input_aliases,
        )
        self._count = flags.iterations or len(self._sets)
        if self._count < len(self._sets):
            notice(f"-I {self._count} uses only {self._count} of the {len(self._sets)} sets of inputs.")
            del self._sets[self._count :]
        if inputs and not flags.data:
            notice("No -d is given, so the inputs are zeros.")
        self._labels = self._read_labels()
        self._comparisons: list[Comparison] = []
        if flags.compare_files:
            files = tensor_outputs.OutputFileList("-C", flags.compare_files, self._outputs)
            expected = ExpectedFiles(files.paths, files.of, flags.dequantize)
            self._compare(", ".join(map(str, files.paths)), expected)

    def run(self) -> None:
        flags = self._flags
        with open_runner(remote=flags.remote, ray=flags.ray, token_file=flags.token_file) as runner:
            main, *other = self._select_backends(runner)
            settings = self._settings(main)
            timings, settings = self._time(runner, settings, other)
            self._report.timed(timings)
            for comparison in self._comparisons:
                self._report.compared(comparison)
            if flags.print_layers or flags.write_layers:
                self._look_inside(runner, settings)
            if flags.times_layers or flags.counters is not None:
                self._profile(runner, settings)
        failures = list(self._failures(timings))
        if any(comparison.failures for comparison in self._comparisons):
            notice(
                "Correct backends can drift apart over many layers, above all quantized ones. "
                "`dinfer verify` judges each layer alone; --tolerance and --tolerance-steps allow more here."
            )
        if failures and self._output_writers:
            notice("The run failed, so the files of -w are left as they were.")
        replace_files(self._diagnosis_writers | ({} if failures else self._output_writers))
        self._report.wrote(self._diagnosis_writers)
        self._report.finish(failures)
        if failures:
            raise Error("\n".join(failures))

    def _select_backends(self, runner: Runner) -> list[Selection]:
        """Those of -c, then those of -B if it is given."""
        flags = self._flags
        lists: list[Any] = [
            self._asked.backends or runner.default_backends(self._graph),
            *filter(None, [flags.compare_backends]),
        ]
        selections = select_backends(
            self._graph, lists, self._asked.options or {}, runner.remote_backends, flags.ray is None
        )
        runner.check_remotes_are_used(list(dict.fromkeys(name for s in selections for name in s.backends)))
        return selections

    def _settings(self, selection: Selection) -> LoadSettings:
        flags = self._flags
        given = {name: array.shape for name, array in self._sets[0].items()} if flags.data else {}
        free = {
            name: shape for name, shape in given.items() if self._graph.tensors[name].static_shape is None
        }
        samples = self._sets[:_MOST_SAMPLES] if flags.data else []
        if flags.sample:
            images = flags.scale, flags.mean, flags.std
            samples = read_samples(self._source, flags.signature, flags.sample, flags.shape, *images)
        return replace(
            self._asked,
            backends=selection.backends,
            options=selection.options,
            threads=flags.threads or (max(1, available_cores() // self._lanes) if self._lanes > 1 else None),
            shapes=self._asked.shapes or free,
            tuning=replace(self._asked.tuning, samples=samples, tolerance=flags.tolerance),
        )

    @property
    def _lanes(self) -> int:
        return max(1, min(self._flags.at_once, self._count))

    def _time(
        self, runner: Runner, settings: LoadSettings, other: Sequence[Selection]
    ) -> tuple[Timings, LoadSettings]:
        """Also gives the settings that load the same plan again."""
        flags, timings = self._flags, Timings()
        with contextlib.ExitStack() as cleanup:
            start = time.perf_counter()
            with showing_progress("dinfer.measure.tuning"):
                model = cleanup.enter_context(runner.load(self._graph, self._name, settings))
            load_ms = (self._read_seconds + time.perf_counter() - start) * 1000
            self._report.loaded(self._source, _backends_of(model), load_ms)
            for note in model.plan.notes:
                notice(note)
            if model.plan.findings:  # another tuning might choose otherwise
                settings = replace(settings, saved=SavedPlan.of(model.plan))
            self._draw(model)
            for selection in other:
                self._compare_with_backends(runner, settings, selection, model)
            if flags.compare_stock:
                from dinfer.tools.run.stock_litert import run_stock

                answers = [run_stock(self._graph, each) for each in self._sets]
                self._compare("LiteRT's interpreter", by_input_set(answers))
            models = [model] * self._lanes
            if not (flags.remote or flags.ray):  # an engine takes one run at a time
                models[1:] = [
                    cleanup.enter_context(runner.load(self._graph, self._name, settings)) for _ in models[1:]
                ]
            lanes = [partial(each.run, outputs=[info.name for info in self._outputs]) for each in models]
            for iteration in cleanup.enter_context(
                contextlib.closing(iterate(lanes, self._sets, self._count))
            ):
                timings.add(iteration)
                self._take(iteration)
            for index, fallback in model.degraded.items():
                notice(f"Partition {index} ran on {fallback.backend}, since {fallback.reason}")
        return timings, settings

    def _take(self, iteration: Iteration) -> None:
        flags, stored = self._flags, iteration.outputs
        if others := [name for name, value in stored.items() if not isinstance(value, np.ndarray)]:
            raise UsageError(
                f"Only Python can get {listing(others)}, which is no tensor; pick outputs with -o."
            )
        for comparison in self._comparisons:
            comparison.check(iteration)
        ranking = flags.top or flags.label_file
        real = stored
        if flags.dequantize or ranking:
            real = {info.name: dequantize(stored[info.name], info) for info in self._outputs}
        shown, tops = real if flags.dequantize else stored, {}
        if ranking:
            count = flags.top or tensor_outputs.DEFAULT_TOP
            tops = tensor_outputs.top_classes(real, count, self._labels, flags.label_file is not None)
        self._report.ran(iteration, shown, tops)
        for path, tensors in self._files.filled(iteration.number, shown).items():
            self._output_writers[path] = tensor_writer(path, tensors)

    def _compare(self, against: str, expected: Expected) -> None:
        outputs = [result_info(self._graph, info.name) for info in self._outputs]
        self._comparisons.append(Comparison(against, expected, outputs, self._bounds.for_layer(self._graph)))

    def _compare_with_backends(
        self, runner: Runner, settings: LoadSettings, selection: Selection, main: Model
    ) -> None:
        """The other side runs the model as the file has it: not rewritten, reduced or cut."""
        plain = replace(
            settings,
            backends=selection.backends,
            options=selection.options,
            stages=None,
            optimization=Optimization(enabled=False),
            constraints=Constraints(keep_slivers=True),
            tuning=Tuning(),
            saved=None,
        )
        with runner.load(self._graph, f"{self._name}.compared", plain) as model:
            backends, names = _backends_of(model), [info.name for info in self._outputs]
            answers = [model.run(inputs, names) for inputs in self._sets]
        if backends == _backends_of(main):
            notice(f"Both sides of -B run on {', '.join(backends)}, so only rewrites and cuts are compared.")
        self._compare(", ".join(backends), by_input_set(answers))

    def _look_inside(self, runner: Runner, settings: LoadSettings) -> None:
        """With a load of its own, since handing out every tensor stops an engine from fusing layers."""
        from dinfer.tools.run.intermediates import layer_lines, with_every_output

        graph = with_every_output(self._graph)
        with runner.load(graph, f"{self._name}.layers", settings) as model:
            results = [model.run(inputs) for inputs in self._sets]
        if hidden := sum(name not in results[0] for layer in graph.layers for name in layer.writes):
            notice(
                f"{hidden:,} values are left out: they are not tensors, or only an engine knows their type."
            )

        def lines() -> Iterator[str]:
            for input_set, tensors in enumerate(results):
                yield from layer_lines(graph, tensors, input_set, self._flags.dequantize)

        def write(file: IO[bytes]) -> None:
            file.writelines(f"{line}\n".encode() for line in lines())

        if self._flags.print_layers:
            self._report.layers(lines())
        if self._layer_file:
            self._diagnosis_writers[self._layer_file] = write

    def _profile(self, runner: Runner, settings: LoadSettings) -> None:
        """The iterations once more, since timing each layer would distort the latencies."""
        from dinfer.tools.run.details import network_details

        flags = self._flags
        with runner.load(self._graph, self._name, settings) as model:
            with model.profile(layers=flags.times_layers, counter_period=flags.counters) as profile:
                for _ in iterate([model.run] * self._lanes, self._sets, self._count):
                    pass
            summary = profile.to_json()
            if flags.network_details:
                summary["network"] = network_details(model.plan)
            if flags.trace:
                self._write_text(flags.trace, json.dumps(profile.to_chrome_trace()))
        as_json = flags.json_profile or flags.network_details
        self._report.profiled(summary, as_json, flags.profile or not (as_json or flags.trace))

    def _draw(self, model: Model) -> None:
        if self._dot_file:
            from dinfer.tools.pictures import plan_to_dot

            self._write_text(self._dot_file, plan_to_dot(model.plan))

    def _write_text(self, path: Path, text: str) -> None:
        self._diagnosis_writers[path] = lambda file: file.write(text.encode())

    def _beside_the_model(self, suffix: str) -> Path:
        """Or in the working folder, where the model's is not one to write in."""
        path = Path(self._source).with_name(self._name + suffix)
        local = not self._source.startswith(hub.SCHEME) and path != Path(self._source)
        return path if local and os.access(path.parent, os.W_OK) else Path(Path(self._source).name + suffix)

    def _read_labels(self) -> list[Labels]:
        if self._flags.label_file:
            return [read_labels(self._flags.label_file)]
        if self._classes:
            return [Labels(self._source, dict(enumerate(names))) for names in self._classes.values()]
        return packed_labels(_local_path(self._source)) if self._flags.top else []

    def _failures(self, timings: Timings) -> Iterator[str]:
        limit = self._flags.threshold_ms
        if limit and (slow := [ms for ms in timings.ms if ms > limit]):
            yield (
                f"{len(slow):,} of {len(timings.ms):,} runs took longer than the threshold of {limit:g} ms; "
                f"the slowest took {max(slow):.3f} ms."
            )
        for comparison in self._comparisons:
            for finding in comparison.failures:
                yield (
                    f"The output {finding.output!r} of iteration {finding.iteration} is out of tolerance "
                    f"against {comparison.against}: {finding.difference}."
                )


def _check_usage(flags: RunFlags) -> None:
    if bool(flags.model) == bool(flags.model_path):
        raise UsageError("Give one model: `dinfer run MODEL`, or `dinfer run -m MODEL`.")
    if flags.subgraph is not None and flags.signature is not None:
        raise UsageError("-x and --signature each pick a subgraph; give one of them.")
    if math.isnan(flags.threshold_ms):
        raise UsageError("-r takes a time in milliseconds, or 0 for none.")
    if flags.counters is not None:
        check_period(flags.counters)
    for name, entries in (("-d", flags.data), ("-w", flags.write), ("-C", flags.compare_files)):
        if entries and not tensor_flags.split_list(entries):
            raise UsageError(f"{name} names no file.")


def _check_targets(model: str, given: Sequence[Path | None]) -> None:
    taken = {Path(model).resolve()}
    for path in filter(None, given):
        if path.resolve() in taken:
            raise UsageError(f"{path} is the model itself, or would be written twice; give another name.")
        taken.add(path.resolve())
    check_writable(filter(None, given))


def _settings_of(flags: RunFlags) -> LoadSettings:
    memory = None if flags.worker_memory is None else parse_size(flags.worker_memory)
    return LoadSettings(
        backends=flags.compute,
        options=parse_options(flags.option),
        stages=flags.stages,
        threads=flags.threads or None,  # 0 is ExecuteNetwork's default
        shapes=parse_shapes(flags.shape),
        optimization=Optimization(not flags.no_optimize, flags.fp16),
        fallback=not flags.no_fallback,
        constraints=Constraints(
            pins=parse_pins(flags.pin),
            keep_slivers=flags.keep_slivers,
            max_partitions=flags.max_partitions,
            worker_memory=memory,
        ),
        tuning=Tuning(goal=flags.goal, seconds=flags.tune_seconds),
    )


def _read_graph(source: str, flags: RunFlags) -> Graph:
    graph = (
        read_model(source, flags.signature)
        if flags.subgraph is None
        else read_subgraph(source, flags.subgraph)
    )
    if flags.compare_stock and graph.dialect != "tflite":
        raise UsageError(f"-A compares with LiteRT's interpreter, but {source} is not TFLite; use -B.")
    if flags.compare_stock and flags.subgraph and "signature" not in graph.details:
        raise UsageError(f"-A cannot run subgraph {flags.subgraph}, which has no signature; use -B.")
    return graph


def _local_path(source: str) -> Path:
    return hub.download(source) if source.startswith(hub.SCHEME) else Path(source)


def _backends_of(model: Model) -> list[str]:
    return list(dict.fromkeys(stage.backend for stage in model.plan.stages))
