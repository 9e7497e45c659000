"""A plan in Graphviz's language: a box for each partition, with its layers inside."""

from collections.abc import Iterator

from dinfer.compiler.planner import Partition, Plan
from dinfer.formatting import format_bytes, printable, shortened
from dinfer.ir.graph import TensorInfo
from dinfer.tools.pictures.labels import backend_colours, format_type


def plan_to_dot(plan: Plan) -> str:
    """Nodes are numbered, so a name from the model appears only in a quoted label."""
    graph, colours = plan.graph, backend_colours(plan)
    lines = [
        "digraph plan {",
        '  graph [fontname="Helvetica", labeljust=l, newrank=true, style="rounded,filled"]',
        '  node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", fillcolor=white]',
        '  edge [fontname="Helvetica", fontsize=9, color="#777777"]',
    ]
    nodes: dict[str, str] = {}
    for index, name in enumerate(dict.fromkeys(graph.inputs)):
        nodes[name] = f"input{index}"
        lines.append(f"  input{index} [shape=ellipse, label={_label('Input', name)}]")
    for partition in plan.partitions:
        lines += _partition(plan, partition, colours[partition.backend], nodes)
    for index, name in enumerate(dict.fromkeys(graph.outputs)):
        lines.append(f"  output{index} [shape=ellipse, label={_label('Output', name)}]")
        if name in nodes:
            lines.append(_edge(nodes[name], f"output{index}", graph.tensors[name]))
    return "\n".join([*lines, "}", ""])


def _partition(plan: Plan, partition: Partition, colour: str, nodes: dict[str, str]) -> Iterator[str]:
    """`nodes` has the node that makes each tensor, and gains this partition's outputs."""
    tensors, edges = partition.subgraph.tensors, []
    title = _label(f"Partition {partition.index}, stage {partition.stage}", partition.backend)
    yield f"  subgraph cluster{partition.index} {{"
    yield f'    label={title}; color="{colour}"; fillcolor="{colour}22"'
    inside: dict[str, str] = {}
    for index, copy in enumerate(partition.copies):
        node = inside[copy.name] = f"copy{partition.index}_{index}"
        label = _label("MemCopy", format_bytes(plan.typical_bytes[copy.name]))
        yield f'    {node} [label={label}, style="dashed"]'
        edges.append(_edge(nodes[copy.name], node, tensors[copy.name]))
    for index, layer in enumerate(partition.subgraph.layers):
        node = f"layer{partition.index}_{index}"
        yield f'    {node} [label={_label(layer.op_type, layer.name)}, color="{colour}"]'
        for name in layer.reads:
            if source := inside.get(name) or nodes.get(name):
                edges.append(_edge(source, node, tensors[name]))
        inside.update(dict.fromkeys(layer.writes, node))
    yield "  }"
    yield from edges
    nodes.update((name, inside[name]) for name in partition.subgraph.outputs if name in inside)


def _edge(source: str, target: str, info: TensorInfo) -> str:
    return f"  {source} -> {target} [label={_label(' ' + format_type(info))}]"


def _label(*lines: str) -> str:
    shown = (shortened(printable(line)) for line in lines)
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in shown)
    return '"' + "\\n".join(escaped) + '"'
