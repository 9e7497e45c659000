"""Reduces float32 layers to float16. This alone changes answers, so it runs only when it is asked for.

Every tensor that had a name keeps its type, the model's inputs and outputs among them: a reduced layer
writes a new tensor, and a conversion gives the old one to whatever still reads it.
"""

from dataclasses import replace

import numpy as np

from dinfer.compiler.passes.dead_layers import remove_dead_layers
from dinfer.compiler.passes.editor import Editor, sweep
from dinfer.ir.dialects import Trait
from dinfer.ir.dialects.constants import plain_value
from dinfer.ir.dialects.patterns import HalfRole
from dinfer.ir.graph import Graph, Layer, TensorInfo

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_LIMITS = np.finfo(np.float16)


def reduce_to_fp16(graph: Graph) -> Graph:
    return remove_dead_layers(sweep(graph, _Reduction(graph).reduce))


class _Reduction:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._halves: dict[str, str] = {}  # a float32 tensor, to its float16 form
        self._reduced: set[str] = set()  # the results of the layers that now compute in float16
        self._widened: dict[str, str] = {}  # a constant, to its float16 form made float32 again

    def reduce(self, editor: Editor, layer: Layer) -> None:
        graph = self._graph
        role = editor.patterns.precision.half_role(graph, layer)
        if role is HalfRole.NONE or len(layer.outputs) != 1 or not editor.may_rewrite(layer):
            return
        floats = [name for name in layer.reads if _is_single(graph.tensors[name])]
        constants = [name for name in floats if name in graph.constants]
        if not _is_single(graph.tensors[layer.outputs[0]]) or not all(map(self._fits, constants)):
            return
        if role is HalfRole.STORES:
            self._store(editor, layer, constants)
            return
        variables = [name for name in floats if name not in graph.constants]
        if role is HalfRole.FOLLOWS and not (variables and self._reduced.issuperset(variables)):
            return
        sources = [graph.producers[name] for name in variables if name in graph.producers]
        typed = all(graph.tensors[name].dtype is not None for name in layer.reads)
        if typed and not any(Trait.DEQUANTIZE in editor.dialect.traits(graph, x) for x in sources):
            self._compute(editor, layer, floats)

    def _store(self, editor: Editor, layer: Layer, constants: list[str]) -> None:
        added = []
        for name in constants:
            if name not in self._widened:
                wide = editor.declare(replace(self._graph.tensors[name], name=f"{name}/fp32"))
                added.append(_conversion(editor, layer, self._half_constant(editor, name), wide.name))
                self._widened[name] = wide.name
        if constants:
            added.append(replace(layer, inputs=tuple(self._widened.get(n, n) for n in layer.inputs)))
            editor.substitute(layer, *((new, [layer]) for new in added))

    def _compute(self, editor: Editor, layer: Layer, floats: list[str]) -> None:
        added = []
        for name in floats:
            if name in self._graph.constants:
                self._half_constant(editor, name)
            elif name not in self._halves:
                added.append(_conversion(editor, layer, name, self._half_tensor(editor, name)))
        result = layer.outputs[0]
        inputs = tuple(self._halves.get(name, name) for name in layer.inputs)
        added.append(replace(layer, inputs=inputs, outputs=(self._half_tensor(editor, result),)))
        added.append(_conversion(editor, layer, self._halves[result], result))
        self._reduced.add(result)
        editor.substitute(layer, *((new, [layer]) for new in added))

    def _fits(self, name: str) -> bool:
        """Whether a constant's largest value neither overflows nor loses digits by being too small."""
        if name in self._halves:
            return True
        value = plain_value(self._graph, name)
        if value is None:
            return False
        peak = max(-float(value.min(initial=0)), float(value.max(initial=0)))
        return peak == 0 or float(_LIMITS.smallest_normal) <= peak <= float(_LIMITS.max)

    def _half_constant(self, editor: Editor, name: str) -> str:
        if name not in self._halves:
            value = editor.dialect.decode(self._graph.tensors[name], self._graph.constants[name])
            self._halves[name] = editor.store(f"{name}/fp16", value.astype(_HALF))
        return self._halves[name]

    def _half_tensor(self, editor: Editor, name: str) -> str:
        info = replace(self._graph.tensors[name], name=f"{name}/fp16", dtype=_HALF)
        self._halves[name] = editor.declare(info).name
        return self._halves[name]


def _is_single(info: TensorInfo) -> bool:
    return info.dtype is not None and info.dtype == _SINGLE


def _conversion(editor: Editor, beside: Layer, source: str, result: str) -> Layer:
    ends = editor.graph.tensors[source], editor.graph.tensors[result]
    layer = editor.patterns.precision.conversion(editor.new_name(f"{result}/conversion"), *ends)
    return replace(layer, hint=beside.hint)
