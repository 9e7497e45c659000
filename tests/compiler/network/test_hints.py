"""A hint outranks the order of backends, but never their support."""

import numpy as np
import pytest

import dinfer
from tests.support.engines import assert_close
from tests.support.models import floats

X = floats(2, 3)


def chain(dialect, **hints):
    net = dinfer.Network(dialect)
    x = net.input("x", X.shape)
    total = net.add(x, x, name="total", hint=hints.get("total"))
    net.output(net.tanh(net.abs(total, name="size", hint=hints.get("size")), name="y"))
    return net


def planned(source, backends, **settings):
    with dinfer.load(source, backends=backends, keep_slivers=True, **settings) as model:
        assert_close(model.run({"x": X}), [np.tanh(abs(2 * X))])
        return homes(model.plan), model.plan.refusals


def homes(plan):
    return {layer.name: part.backend for part in plan.partitions for layer in part.subgraph.layers}


def test_a_hint_reaches_past_a_backend_that_takes_everything(dialect):
    placed, reasons = planned(chain(dialect, total="npu"), "reference,other=mock,npu=mock")
    assert placed == {"total": "npu", "size": "reference", "y": "reference"}
    assert reasons["total"]["reference"] == "the layer is hinted to npu"
    assert list(reasons) == ["total"]


def test_a_refused_hint_falls_back_in_order_with_the_reason(dialect):
    placed, reasons = planned(chain(dialect, size="mock"), "first=reference,mock,last=reference")
    assert set(placed.values()) == {"first"}
    assert reasons == {"size": {"mock": "it supports only Add and 2-D convolution"}}


def test_a_hint_never_adds_a_backend(dialect):
    placed, reasons = planned(chain(dialect, total="mock"), "reference")
    assert set(placed.values()) == {"reference"}
    assert reasons == {"total": {"mock": "it is hinted, but is not among the backends"}}


def test_a_file_keeps_no_hint(dialect, tmp_path):
    chain(dialect, total="mock").save(tmp_path / "model")
    placed, reasons = planned(tmp_path / "model", "reference,mock")
    assert (set(placed.values()), reasons) == ({"reference"}, {})


@pytest.mark.parametrize("hint", [None, "mock"])
def test_a_hint_opens_a_group_that_engines_would_fuse(hint):
    net = dinfer.Network()
    real = net.dequantize(net.input("x", [2], "int8", quantization=(0.5, 0)))
    net.output(net.quantize(net.add(real, real, name="total", hint=hint), "int8", (0.25, 0)), "y")
    with dinfer.load(net, backends="mock,reference", keep_slivers=True) as model:
        assert homes(model.plan)["total"] == (hint or "reference")
        assert model.run({"x": [1, -3]})["y"].tolist() == [4, -12]


def test_layers_that_cannot_part_follow_the_first_hint():
    net = dinfer.Network()
    items = net.layer("SequenceConstruct", [net.input("x", [2])], name="list", hint="b")
    net.output(net.layer("SequenceAt", [items, 0], name="item", hint="a"))
    with dinfer.load(net, backends="a=reference,b=reference") as model:
        assert homes(model.plan) == {"list": "b", "item": "b"}
        assert model.plan.refusals["item"] == {"a": "it must stay with 'list', which is hinted to b"}


def test_a_convolution_goes_to_its_hint_whatever_the_dialect_puts_around_it(dialect):
    net = dinfer.Network(dialect)
    net.output(
        net.conv2d(net.input("x", [1, 4, 4, 2]), floats(3, 3, 3, 2), padding=2, name="conv", hint="mock")
    )
    with dinfer.load(net, backends="reference,mock") as model:
        assert [name for name, backend in homes(model.plan).items() if backend == "mock"] == ["conv"]
