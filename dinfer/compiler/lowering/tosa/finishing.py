"""From all that the rules emitted to the graph: only what the outputs need, under the source's names."""

from collections.abc import Mapping
from dataclasses import replace

from dinfer.compiler.lowering.builder import Builder
from dinfer.ir.graph import Graph, Layer


def finished(builder: Builder, names: Mapping[str, str], outputs: Mapping[str, str]) -> Graph:
    """`names` has the source's name for tensors that hold one's value, and `outputs` each output's tensor."""
    source = builder.source
    renamed = {old: new for old, new in names.items() if old not in source.tensors and new not in outputs}
    # An output that is an input or a constant too cannot have that one's name.
    renamed |= {old: new for new, old in outputs.items() if new in source.producers}

    def rename(tensors: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed.get(name, name) for name in tensors)

    needed = {*outputs.values(), *source.inputs}
    layers: list[Layer] = []
    for layer in reversed(builder.layers):
        if not needed.isdisjoint(layer.outputs):
            needed.update(layer.inputs)
            layers.append(replace(layer, inputs=rename(layer.inputs), outputs=rename(layer.outputs)))
    kept = {name: renamed.get(name, name) for name in builder.tensors if name in needed}
    return Graph(
        dialect=builder.dialect,
        name=source.name,
        inputs=tuple(dict.fromkeys(source.inputs)),
        outputs=rename(tuple(outputs[name] for name in dict.fromkeys(source.outputs))),
        layers=tuple(reversed(layers)),
        tensors={new: replace(builder.tensors[old], name=new) for old, new in kept.items()},
        constants={new: builder.constants[old] for old, new in kept.items() if old in builder.constants},
    )
