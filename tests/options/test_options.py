"""That arguments, flags and the keys of dinfer.yaml all follow from one declaration."""

import inspect
import math
import pydoc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import dinfer
from dinfer.cli.flags.options import OptionFlags
from dinfer.errors import ModelError, UsageError
from dinfer.options import kinds
from dinfer.options.declaring import declared, option
from dinfer.options.functions import with_keywords
from dinfer.options.model import LoadOptions, PartitionOptions
from dinfer.options.server import ServeOptions
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.wire.address import UsualPort
from dinfer.serving.repository import Configuration
from dinfer.serving.repository.own_config import read_own_config
from tests.support.command import command


def from_flags(*words):
    flags, app, seen = OptionFlags(*declared(ServeOptions)), typer.Typer(), []

    @app.command()
    @flags.add_to()
    def probe(**given: Any) -> None:
        seen.append(flags.read(given))

    CliRunner().invoke(app, words, catch_exceptions=False)
    return seen[0]


def from_yaml(folder, text):
    (folder / "dinfer.yaml").write_text(text)
    read_own_config(folder / "dinfer.yaml", found := Configuration())
    return found.load | found.policy


def test_a_declaration_gives_an_argument_with_its_help_and_its_check():
    @dataclass(frozen=True, kw_only=True)
    class Extended(PartitionOptions):
        least_layers: int = option(3, kinds.count(9), "The fewest layers of a partition.")

    @with_keywords(Extended)
    def plan(model, options):
        return model, options.least_layers

    assert (plan("m"), plan(model="m", least_layers=5)) == (("m", 3), ("m", 5))
    assert "least_layers: The fewest layers of a partition." in plan.__doc__
    assert declared(Extended)["least_layers"].flags == "--least-layers"
    with pytest.raises(UsageError, match=r"least_layers must be at most 9, not 10\."):
        plan("m", least_layers=10)
    with pytest.raises(TypeError, match=r"plan\(\) got an unexpected keyword argument 'layers'"):
        plan("m", layers=1)


@pytest.mark.parametrize(("name", "group"), [("load", LoadOptions), ("serve", ServeOptions)])
def test_help_shows_each_argument(name, group):
    function = getattr(dinfer, name)
    assert list(inspect.signature(function).parameters) == ["model", *declared(group)]
    shown = pydoc.plain(pydoc.render_doc(function))
    assert "keep_slivers: bool = False" in shown
    assert all(f"\n        {each}: " in shown for each in declared(group))


def test_flags_have_the_defaults_of_the_arguments():
    assert vars(from_flags()) == vars(ServeOptions())


@pytest.mark.parametrize(
    ("name", "value", "flags", "yaml"),
    [
        ("backends", ["a", "b"], "-c a --compute b", "[a, b]"),
        ("keep_slivers", True, "--keep-slivers", "true"),
        ("optimize", False, "--no-optimize", "false"),
        ("options", {"a.b": "c=d"}, "-O a.b=c=d", "{a: {b: c=d}}"),
        ("pins", {"x=y": "a"}, "--pin x=y=a --pin x=y=b", "{x=y: a}"),
        ("resources", {"a.memory": 2e9}, "--resource a.memory=2e9", "{a.memory: 2000000000}"),
        ("worker_memory", 2048, "--worker-memory 2KiB", "2KiB"),
        ("tune_seconds", 0.5, "--tune-seconds 0.5", "0.5"),
        ("sequence_timeout", 1e12, "--sequence-timeout 1e12", "1000000000000"),
    ],
)
def test_a_value_is_the_same_however_it_is_given(tmp_path, name, value, flags, yaml):
    assert getattr(ServeOptions(**{name: value}), name) == value
    assert getattr(from_flags(*flags.split()), name) == value
    assert from_yaml(tmp_path, f"{name}: {yaml}") == {name: value}


@pytest.mark.parametrize(
    ("name", "value", "flag", "yaml"),
    [
        ("stages", 0, "0", "0"),
        ("threads", 2**31, "2147483648", "2147483648"),
        ("replicas", (0, 2), "0:2", "[0, 2]"),
        ("goal", "speed", "speed", "speed"),
        ("tolerance", math.nan, "nan", ".nan"),
        ("batch_delay", 1e6, "1e6", "1000000"),
        ("sequence_timeout", 1e13, "1e13", "10000000000000"),
        ("worker_memory", 0, "0", "0"),
        ("worker_memory", 2**64, "16777216TiB", "16777216TiB"),
        ("worker_memory", "lots", "lots", "lots"),
    ],
)
def test_a_limit_is_the_same_however_it_is_given(tmp_path, name, value, flag, yaml):
    with pytest.raises(UsageError, match=f"^{name} must be "):
        dinfer.serve("absent.onnx", **{name: value})
    spelled = f"--{name.replace('_', '-')}"
    with pytest.raises(UsageError, match=f"^{spelled} takes "):
        from_flags(spelled, flag)
    with pytest.raises(ModelError, match=f"dinfer.yaml, {name} must be "):
        from_yaml(tmp_path, f"{name}: {yaml}")


@pytest.mark.parametrize(
    ("name", "given", "used"),
    [
        ("stages", np.int64(2), 2),
        ("replicas", [1, np.int32(3)], (1, 3)),
        ("grpc_port", np.uint16(80), 80),
        ("http_port", None, None),
        ("metrics_port", UsualPort(8002), UsualPort(8002)),
        ("batch_delay", np.float32(0.5), 0.5),
        ("hang_timeout", math.inf, math.inf),
        ("fp16", 1, True),
        ("backends", ("a", "b"), ["a", "b"]),
        ("remote", "host:1", "host:1"),
        ("plan", Path("p"), Path("p")),
        ("samples", {"x": 1}, ({"x": 1},)),
    ],
)
def test_python_may_give_a_value_of_a_like_type(name, given, used):
    found = getattr(ServeOptions(**{name: given}), name)
    assert (found, type(found)) == (used, type(used))


@pytest.mark.parametrize(("name", "given"), [("insecure", "false"), ("fp16", "0"), ("grpc_port", 8001.5)])
def test_python_may_not_give_a_value_that_would_be_misread(name, given):
    with pytest.raises(UsageError, match=f"^{name} must be "):
        ServeOptions(**{name: given})


@pytest.mark.parametrize("text", ["fp16: 'no'", "stages: true", "stages: null", "plan: ../p", "samples: []"])
def test_a_file_must_give_the_very_type(tmp_path, text):
    with pytest.raises(ModelError, match=text.partition(":")[0]):
        from_yaml(tmp_path, text)


def test_a_model_s_keys_override_the_server_s_options(tmp_path):
    server = LoadSettings.of(ServeOptions(replicas=(2, 4), pins={"a": "b"}, fp16=True, goal="latency"))
    own = server.overridden(from_yaml(tmp_path, "replicas: 1\nkeep_slivers: true\ntune_seconds: 3"))
    assert (own.replicas, own.max_replicas, own.optimization.fp16) == (1, None, True)
    assert (own.constraints.pins, own.constraints.keep_slivers) == ({"a": "b"}, True)
    assert (own.tuning.goal, own.tuning.tune_seconds) == ("latency", 3)


def test_the_common_flags_of_serve_come_first():
    common, _, rest = command("serve --help").out.partition("\nPlanning:")
    assert all(flag in common for flag in ("--compute", "--replicas", "--max-batch", "--grpc-port"))
    assert common.count("\n  -") <= 12
    assert all(flag in rest for flag in ("--keep-slivers", "--tls-cert", "--allow-fault-injection"))
