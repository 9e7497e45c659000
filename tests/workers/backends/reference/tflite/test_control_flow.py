"""Bodies, variables and hash tables, against LiteRT."""

import numpy as np
import pytest

from dinfer.errors import InputError
from dinfer.ir.dialects.tflite.tables import schema
from dinfer.ir.graph import STRING, Graph, Layer, State, TensorInfo
from tests.support.single_op import (
    check_sequence,
    weight,
)


class Builder:
    """A graph written layer by layer. A tensor is given by its name, or as the array that is its value."""

    def __init__(self, **inputs):
        self.inputs, self.layers, self.constants, self.state = tuple(inputs), [], {}, ()
        self.tensors = {name: self.describe(name, like) for name, like in inputs.items()}

    def describe(self, name, like):
        if like is HANDLE:
            return TensorInfo(name, None, (1,), details={"type": schema.TensorType.RESOURCE})
        return TensorInfo(name, like.dtype, like.shape)

    def tensor(self, like):
        name = f"t{len(self.tensors)}"
        self.tensors[name] = self.describe(name, like)
        return name

    def state_tensor(self, like):
        name = self.tensor(like)
        self.state += (State(name, name, weight(like * 0)),)
        return name

    def operand(self, value):
        if isinstance(value, str):
            return value
        name = self.tensor(value)
        self.constants[name] = weight(value)
        return name

    def add(self, op, operands, results=(), table=None, **options):
        """`results` are examples of the outputs. It returns their names."""
        inputs, outputs = tuple(map(self.operand, operands)), tuple(map(self.tensor, results))
        details = {"options": table} if table else {}
        self.layers.append(
            Layer(f"layer{len(self.layers)}", f"tflite.{op}", inputs, outputs, options, (), details)
        )
        return outputs

    def variable(self):
        return self.add("VAR_HANDLE", [], [HANDLE], "VarHandleOptions", shared_name=b"total")[0]

    def graph(self, *outputs):
        return Graph(
            "tflite",
            "test",
            self.inputs,
            outputs,
            tuple(self.layers),
            self.tensors,
            self.constants,
            self.state,
        )


HANDLE = object()
PAIR, COUNT, FLAG = np.array([1, -2], np.float32), np.array([1], np.int32), np.array([True])


def applying(op):
    body = Builder(a=PAIR, b=PAIR)
    return body.graph(*body.add(op, "ab", [PAIR], f"{op.title()}Options"))


def branching(main, operands, then, otherwise, results=(PAIR,)):
    return main.add(
        "IF", operands, results, "IfOptions", then_subgraph_index=then, else_subgraph_index=otherwise
    )


def looping(main, count, value, advance, like=PAIR):
    """Applies `advance` to a value `count` times."""
    condition, body = Builder(left=COUNT, value=like), Builder(left=COUNT, value=like)
    bodies = {
        "cond_subgraph_index": condition.graph(*condition.add("GREATER", ["left", COUNT * 0], [FLAG])),
        "body_subgraph_index": body.graph(
            *body.add("SUB", ["left", COUNT], [COUNT], "SubOptions"), advance(body)
        ),
    }
    return main.add("WHILE", [count, value], [COUNT, like], "WhileOptions", **bodies)[1]


def test_if(backend):
    main = Builder(flag=FLAG, x=PAIR)
    graph = main.graph(*branching(main, ["flag", "x", PAIR * 3], applying("ADD"), applying("MUL")))
    check_sequence(backend, graph, [{"flag": flag, "x": PAIR} for flag in (FLAG, ~FLAG)])


def test_while_with_a_value_that_grows(backend):
    def double(body):
        return body.add("CONCATENATION", ["value", "value"], [PAIR], "ConcatenationOptions")[0]

    main = Builder(count=COUNT, x=PAIR)
    graph = main.graph(looping(main, "count", "x", double))
    check_sequence(backend, graph, [{"count": COUNT * count, "x": PAIR} for count in (3, 0, 1)])


def test_composite(backend):
    main = Builder(x=PAIR)
    options = {
        "name": b"test.product",
        "decomposition_subgraph_index": applying("MUL"),
        "composite_attributes": (0,),
    }
    graph = main.graph(
        *main.add("STABLEHLO_COMPOSITE", ["x", PAIR * 3], [PAIR], "StableHLOCompositeOptions", **options)
    )
    check_sequence(backend, graph, [{"x": PAIR}])


def test_what_is_wrong_inside_a_body_is_a_refusal(backend):
    main = Builder(flag=FLAG, x=PAIR)
    branching(main, ["flag", "x", "x"], applying("ADD"), applying("CUSTOM:Mine"))
    branching(main, ["flag", "x"], applying("ADD"), applying("ADD"))
    refusals = backend.support(main.graph())
    assert "no kernel for CUSTOM:Mine" in refusals["layer0"]
    assert "are (float32, float32), not (float32)" in refusals["layer1"]


@pytest.fixture
def accumulator():
    """Adds x to a variable `count` times inside a loop, and then picks an element of the variable."""

    def accumulate(body):
        (old,) = body.add("READ_VARIABLE", [body.variable()], [PAIR])
        body.add("ASSIGN_VARIABLE", [body.variable(), *body.add("ADD", [old, "value"], [PAIR], "AddOptions")])
        return "value"

    setup, main = Builder(), Builder(count=COUNT, x=PAIR, index=COUNT)
    setup.add("ASSIGN_VARIABLE", [setup.variable(), PAIR * 10])
    main.add("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=setup.graph())
    looping(main, "count", "x", accumulate)
    (total,) = main.add("READ_VARIABLE", [main.variable()], [PAIR])
    return main.graph(*main.add("GATHER", [total, "index"], [PAIR[:1]], "GatherOptions"))


def request(count, index=0):
    return {"count": COUNT * count, "x": PAIR, "index": COUNT * index}


def test_a_variable_that_a_loop_assigns(backend, accumulator):
    check_sequence(backend, accumulator, [request(2), request(0, 1), request(3, 1)])


def test_hidden_state_belongs_to_its_sequence_and_survives_a_failed_request(backend, accumulator):
    workload, first, second = backend.compile(accumulator), {}, {}

    def total(state, index=0):
        return workload.run(request(1, index), state=state)[accumulator.outputs[0]].item()

    assert [total(state) for state in (first, first, None, second, None)] == [11, 12, 11, 11, 11]
    with pytest.raises(InputError, match="out of bounds"):
        total(first, index=2)
    assert total(first) == 13


def test_a_variable_keeps_its_value_when_the_caller_reuses_the_input(backend):
    setup, main = Builder(), Builder(x=PAIR)
    setup.add("ASSIGN_VARIABLE", [setup.variable(), PAIR])
    main.add("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=setup.graph())
    (old,) = main.add("READ_VARIABLE", [main.variable()], [PAIR])
    main.add("ASSIGN_VARIABLE", [main.variable(), "x"])
    workload, state, buffer = backend.compile(main.graph(old)), {}, PAIR * 5
    workload.run({"x": buffer}, state=state)
    buffer[:] = 0
    assert workload.run({"x": buffer}, state=state)[old].tolist() == [5, -10]


ROW = PAIR[None]


def recurring(body):
    matrix = np.eye(2, dtype=np.float32)
    return body.add("RNN", [ROW, matrix, matrix, PAIR, body.state_tensor(ROW)], [ROW], "RNNOptions")[0]


@pytest.mark.parametrize("step", [recurring, lambda body: looping(body, "left", "value", recurring, ROW)])
def test_a_recurrent_layer_inside_a_loop_keeps_its_state_until_the_loop_ends(backend, step):
    main = Builder(count=COUNT, x=ROW)
    graph = main.graph(looping(main, "count", "x", step, ROW))
    check_sequence(backend, graph, [{"count": COUNT * count, "x": ROW} for count in (3, 2, 1)])


def test_a_recurrent_layer_inside_a_branch_starts_fresh_each_time(backend):
    main, branches = Builder(flag=FLAG, x=ROW), (Builder(x=ROW), Builder(x=ROW))
    graph = main.graph(*branching(main, ["flag", "x"], *(b.graph(recurring(b)) for b in branches), [ROW]))
    check_sequence(backend, graph, [{"flag": flag, "x": ROW} for flag in (FLAG, FLAG, ~FLAG)])


@pytest.mark.parametrize("finds_words", [False, True])
def test_hash_table(backend, finds_words):
    words, numbers = np.array([b"one", b"two", b"one", b"none"], STRING), np.array([1, 2, 1, -1])
    keys, values = (numbers, words) if finds_words else (words, numbers)
    values = np.concatenate([values[:2], values[1:2], values[3:]])  # the repeated key gets another value
    codes = [schema.TensorType.STRING, schema.TensorType.INT64][:: -1 if finds_words else 1]

    def table(builder):
        return builder.add(
            "HASHTABLE",
            [],
            [HANDLE],
            "HashtableOptions",
            table_id=3,
            key_dtype=codes[0],
            value_dtype=codes[1],
        )[0]

    setup, main = Builder(), Builder(keys=keys.reshape(2, 2))
    setup.add("HASHTABLE_IMPORT", [table(setup), keys[:3], values[:3]])
    main.add("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=setup.graph())
    found = main.add("HASHTABLE_FIND", [table(main), "keys", values[3:]], [values])
    graph = main.graph(*found, *main.add("HASHTABLE_SIZE", [table(main)], [numbers]))
    check_sequence(backend, graph, [{"keys": keys.reshape(2, 2)}] * 2)
