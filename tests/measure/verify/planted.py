"""A backend with a fault in it, and the command as a function."""

import json
from dataclasses import replace

from typer.testing import CliRunner

from dinfer.backend import registry
from dinfer.cli.main import app


def planted(name, spoil):
    """Meanwhile the backend of this name compiles `spoil(subgraph, layer)` in place of each layer."""

    def wrap(backend):
        compile_real = backend.compile
        backend.compile = lambda graph: compile_real(
            replace(graph, layers=tuple(spoil(graph, layer) or layer for layer in graph.layers))
        )
        return backend

    return registry.wrapping(name, wrap)


def swapping(name, op):
    return lambda _graph, layer: layer.name == name and replace(layer, op=op)


def printed(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)


def verify(*arguments):
    done = printed(*arguments, "--json")
    report = json.loads(done.stdout, parse_constant=lambda word: 1 / 0)
    assert done.exit_code == (0 if report["passed"] else 1)
    return report


def statuses(report):
    return {layer["name"]: layer["status"] for layer in report["layers"]}
