"""One `dinfer run`, in its order: check and read everything, load, run, report, and only then write."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from dinfer.compiler.passes import Optimization
from dinfer.compiler.planner.saved import SavedPlan
from dinfer.compiler.planner.settings import Constraints, Tuning
from dinfer.errors import Error, UsageError, listing
from dinfer.ir.dialects import get_dialect, hub
from dinfer.ir.dialects.files import read_model, read_signatures, read_subgraph
from dinfer.ir.graph import Array, Graph
from dinfer.ir.tensorfiles import check_writable, dequantize, replace_files
from dinfer.ir.tensorfiles.labels import Labels, packed_labels, read_labels
from dinfer.ir.tensorfiles.writing import Writer, tensor_writer
from dinfer.loading import pick_graph
from dinfer.machine import available_cores
from dinfer.measure.verify.bounds import result_info
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.model import Model
from dinfer.serving.runner import Runner, open_runner
from dinfer.tools.run.backends import Selection, select_backends
from dinfer.tools.run.comparisons import Comparison, Expected, ExpectedFiles, by_input_set
from dinfer.tools.run.iterations import Iteration, Timings, iterate
from dinfer.tools.run.reporter import Reporter
from dinfer.tools.run.settings import RunSettings
from dinfer.tools.tensors.inputs import InputFiles
from dinfer.tools.tensors.outputs import DEFAULT_TOP, OutputFileList, Tops, top_classes
from dinfer.tools.tensors.selection import pick_tensors

_MOST_SAMPLES = 8  # of the inputs of -d, for tuning


class Session:
    def __init__(self, settings: RunSettings, reporter: Reporter) -> None:
        self._settings, self._source = settings, settings.model
        self._name = Path(self._source).stem
        self._reporter = reporter
        self._output_writers: dict[Path, Writer] = {}
        self._diagnosis_writers: dict[Path, Writer] = {}

        start = time.perf_counter()
        self._base_load = settings.load
        if settings.plan_file is None:
            self._graph = _read_graph(settings)
        else:
            graphs = read_signatures(self._source)
            self._graph, self._base_load = pick_graph(
                self._source, graphs, settings.signature, self._base_load, settings.plan_file
            )
        self._graph, self._classes = get_dialect(self._graph.dialect).scores_as_tensors(self._graph)
        graph = self._graph
        self._read_seconds = time.perf_counter() - start
        inputs, outputs = graph.input_infos, [graph.tensors[name] for name in dict.fromkeys(graph.outputs)]
        self._outputs = pick_tensors("output", outputs, settings.output_names, graph.output_aliases)
        self._files = OutputFileList("-w", settings.output_files, self._outputs)
        self._dot_file = self._beside_the_model(".dot") if settings.draw else None
        self._layer_file = Path(f"{self._name}.layers.jsonl") if settings.write_layers else None
        _check_targets(
            self._source, [*set(self._files.paths), self._dot_file, self._layer_file, settings.trace]
        )
        self._sets = self._read_sets(settings.inputs)
        self._count = settings.iterations or len(self._sets)
        if self._count < len(self._sets):
            self._reporter.notice(
                f"-I {self._count} uses only {self._count} of the {len(self._sets)} sets of inputs."
            )
            del self._sets[self._count :]
        if inputs and not settings.inputs.paths:
            self._reporter.notice("No -d is given, so the inputs are zeros.")
        self._labels = self._read_labels()
        self._comparisons: list[Comparison] = []
        if settings.compare_files:
            files = OutputFileList("-C", settings.compare_files, self._outputs)
            expected = ExpectedFiles(files.paths, files.of, settings.dequantize)
            self._compare(", ".join(map(str, files.paths)), expected)

    def run(self) -> None:
        settings = self._settings
        with open_runner(remote=settings.remote, ray=settings.ray, token_file=settings.token_file) as runner:
            main, *other = self._select_backends(runner)
            load = self._load_settings(main)
            timings, load = self._time(runner, load, other)
            self._reporter.timed(timings)
            for comparison in self._comparisons:
                self._reporter.compared(comparison)
            if settings.print_layers or settings.write_layers:
                self._look_inside(runner, load)
            if settings.times_layers or settings.counter_period is not None:
                self._profile(runner, load)
        failures = list(self._failures(timings))
        if any(comparison.failures for comparison in self._comparisons):
            self._reporter.notice(
                "Correct backends can drift apart over many layers, above all quantized ones. "
                "`dinfer verify` judges each layer alone; --tolerance and --tolerance-steps allow more here."
            )
        if failures and self._output_writers:
            self._reporter.notice("The run failed, so the files of -w are left as they were.")
        replace_files(self._diagnosis_writers | ({} if failures else self._output_writers))
        self._reporter.wrote(self._diagnosis_writers)
        self._reporter.finish(failures)
        if failures:
            raise Error("\n".join(failures))

    def _read_sets(self, files: InputFiles) -> list[dict[str, Array]]:
        return files.read(self._graph.input_infos, self._settings.load.shapes, self._graph.input_aliases)

    def _select_backends(self, runner: Runner) -> list[Selection]:
        """Those of -c, then those of -B if it is given."""
        settings = self._settings
        lists: list[Any] = [
            self._base_load.backends or runner.default_backends(self._graph),
            *filter(None, [settings.compare_backends]),
        ]
        selections = select_backends(
            self._graph, lists, self._base_load.options or {}, runner.remote_backends, settings.ray is None
        )
        runner.check_remotes_are_used(list(dict.fromkeys(name for s in selections for name in s.backends)))
        return selections

    def _load_settings(self, selection: Selection) -> LoadSettings:
        settings = self._settings
        given = {name: array.shape for name, array in self._sets[0].items()} if settings.inputs.paths else {}
        free = {
            name: shape for name, shape in given.items() if self._graph.tensors[name].static_shape is None
        }
        samples = self._sets[:_MOST_SAMPLES] if settings.inputs.paths else []
        if settings.samples:
            samples = self._read_sets(settings.samples)
        return replace(
            self._base_load,
            backends=selection.backends,
            options=selection.options,
            threads=settings.load.threads
            or (max(1, available_cores() // self._lanes) if self._lanes > 1 else None),
            shapes=self._base_load.shapes or free,
            tuning=replace(self._base_load.tuning, samples=samples),
        )

    @property
    def _lanes(self) -> int:
        return max(1, min(self._settings.at_once, self._count))

    def _time(
        self, runner: Runner, load: LoadSettings, other: Sequence[Selection]
    ) -> tuple[Timings, LoadSettings]:
        """Also gives the settings that load the same plan again."""
        settings, timings = self._settings, Timings()
        with contextlib.ExitStack() as cleanup:
            start = time.perf_counter()
            with self._reporter.loading():
                model = cleanup.enter_context(runner.load(self._graph, self._name, load))
            load_ms = (self._read_seconds + time.perf_counter() - start) * 1000
            self._reporter.loaded(self._source, _backends_of(model), load_ms)
            for note in model.plan.notes:
                self._reporter.notice(note)
            if model.plan.findings:  # another tuning might choose otherwise
                load = replace(load, saved=SavedPlan.of(model.plan))
            self._draw(model)
            for selection in other:
                self._compare_with_backends(runner, load, selection, model)
            if settings.compare_stock:
                from dinfer.tools.run.stock_litert import run_stock

                answers = [run_stock(self._graph, each) for each in self._sets]
                self._compare("LiteRT's interpreter", by_input_set(answers))
            models = [model] * self._lanes
            if not (settings.remote or settings.ray):  # an engine takes one run at a time
                models[1:] = [
                    cleanup.enter_context(runner.load(self._graph, self._name, load)) for _ in models[1:]
                ]
            lanes = [partial(each.run, outputs=[info.name for info in self._outputs]) for each in models]
            for iteration in cleanup.enter_context(
                contextlib.closing(iterate(lanes, self._sets, self._count))
            ):
                timings.add(iteration)
                self._take(iteration)
            for index, fallback in model.degraded.items():
                self._reporter.notice(f"Partition {index} ran on {fallback.backend}, since {fallback.reason}")
        return timings, load

    def _take(self, iteration: Iteration) -> None:
        settings, stored = self._settings, iteration.outputs
        if others := [name for name, value in stored.items() if not isinstance(value, np.ndarray)]:
            raise UsageError(
                f"Only Python can get {listing(others)}, which is no tensor; pick outputs with -o."
            )
        for comparison in self._comparisons:
            comparison.check(iteration)
        ranking = settings.top or settings.label_file
        real = stored
        if settings.dequantize or ranking:
            real = {info.name: dequantize(stored[info.name], info) for info in self._outputs}
        shown = real if settings.dequantize else stored
        tops: Tops = {}
        if ranking:
            count = settings.top or DEFAULT_TOP
            tops = top_classes(real, count, self._labels, settings.label_file is not None)
        self._reporter.ran(iteration, shown, tops)
        for path, tensors in self._files.filled(iteration.number, shown).items():
            self._output_writers[path] = tensor_writer(path, tensors)

    def _compare(self, against: str, expected: Expected) -> None:
        outputs = [result_info(self._graph, info.name) for info in self._outputs]
        self._comparisons.append(
            Comparison(against, expected, outputs, self._settings.bounds.for_layer(self._graph))
        )

    def _compare_with_backends(
        self, runner: Runner, load: LoadSettings, selection: Selection, main: Model
    ) -> None:
        """The other side runs the model as the file has it: not rewritten, reduced or cut."""
        plain = replace(
            load,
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
            self._reporter.notice(
                f"Both sides of -B run on {', '.join(backends)}, so only rewrites and cuts are compared."
            )
        self._compare(", ".join(backends), by_input_set(answers))

    def _look_inside(self, runner: Runner, load: LoadSettings) -> None:
        """With a load of its own, since handing out every tensor stops an engine from fusing layers."""
        from dinfer.tools.run.intermediates import layer_lines, with_every_output

        graph = with_every_output(self._graph)
        with runner.load(graph, f"{self._name}.layers", load) as model:
            results = [model.run(inputs) for inputs in self._sets]
        if hidden := sum(name not in results[0] for layer in graph.layers for name in layer.writes):
            self._reporter.notice(
                f"{hidden:,} values are left out: they are not tensors, or only an engine knows their type."
            )

        def lines() -> Iterator[str]:
            for input_set, tensors in enumerate(results):
                yield from layer_lines(graph, tensors, input_set, self._settings.dequantize)

        def write(file: IO[bytes]) -> None:
            file.writelines(f"{line}\n".encode() for line in lines())

        if self._settings.print_layers:
            self._reporter.layers(lines())
        if self._layer_file:
            self._diagnosis_writers[self._layer_file] = write

    def _profile(self, runner: Runner, load: LoadSettings) -> None:
        """The iterations once more, since timing each layer would distort the latencies."""
        from dinfer.tools.run.details import network_details

        settings = self._settings
        with runner.load(self._graph, self._name, load) as model:
            with model.profile(
                layers=settings.times_layers, counter_period=settings.counter_period
            ) as profile:
                for _ in iterate([model.run] * self._lanes, self._sets, self._count):
                    pass
            summary = profile.to_json()
            if settings.network_details:
                summary["network"] = network_details(model.plan)
            if settings.trace:
                self._write_text(settings.trace, json.dumps(profile.to_chrome_trace()))
        as_json = settings.json_profile or settings.network_details
        self._reporter.profiled(summary, as_json, settings.profile or not (as_json or settings.trace))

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
        if self._settings.label_file:
            return [read_labels(self._settings.label_file)]
        if self._classes:
            return [Labels(self._source, dict(enumerate(names))) for names in self._classes.values()]
        return packed_labels(_local_path(self._source)) if self._settings.top else []

    def _failures(self, timings: Timings) -> Iterator[str]:
        limit = self._settings.threshold_ms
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


def _check_targets(model: str, given: Sequence[Path | None]) -> None:
    taken = {Path(model).resolve()}
    for path in filter(None, given):
        if path.resolve() in taken:
            raise UsageError(f"{path} is the model itself, or would be written twice; give another name.")
        taken.add(path.resolve())
    check_writable(filter(None, given))


def _read_graph(settings: RunSettings) -> Graph:
    source = settings.model
    graph = (
        read_model(source, settings.signature)
        if settings.subgraph is None
        else read_subgraph(source, settings.subgraph)
    )
    if settings.compare_stock and graph.dialect != "tflite":
        raise UsageError(f"-A compares with LiteRT's interpreter, but {source} is not TFLite; use -B.")
    if settings.compare_stock and settings.subgraph and "signature" not in graph.details:
        raise UsageError(f"-A cannot run subgraph {settings.subgraph}, which has no signature; use -B.")
    return graph


def _local_path(source: str) -> Path:
    return hub.download(source) if source.startswith(hub.SCHEME) else Path(source)


def _backends_of(model: Model) -> list[str]:
    return list(dict.fromkeys(stage.backend for stage in model.plan.stages))
