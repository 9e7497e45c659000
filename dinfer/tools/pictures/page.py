"""A plan as one page that needs nothing else.

The model's names enter it only as JSON, and its script puts them on the page only as text.
"""

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

from dinfer.compiler.planner import Plan
from dinfer.compiler.planner.explain import explain
from dinfer.ir.graph import Graph, Layer
from dinfer.tools.pictures.labels import backend_colours, format_type

_SCRIPTS = ("elements.js", "diagram.js", "layers.js", "main.js")


def plan_to_html(plan: Plan, title: str) -> str:
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    policy = (
        f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_hash(style)}; script-src {_hash(script)}; require-trusted-types-for 'script'"
    )
    # With no "<" in it, nothing in the data can end its element.
    data = json.dumps(_data(plan, title), separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(policy=policy, style=style, script=script, data=data)


def _data(plan: Plan, title: str) -> dict[str, Any]:
    """What `--json` has, and each layer's operands."""
    data, colours = explain(plan), backend_colours(plan)
    for partition, entry in zip(plan.partitions, data["partitions"], strict=True):
        entry["colour"] = colours[partition.backend]
        for layer, described in zip(partition.layers, entry["layers"], strict=True):
            described.update(_operands(partition.subgraph, layer))
    for end in data["inputs"] + data["outputs"]:
        end["type"] = format_type(plan.graph.tensors[end["name"]])
    return {**data, "title": title}


def _operands(graph: Graph, layer: Layer) -> dict[str, Any]:
    def described(name: str) -> tuple[str, str]:
        return name, "constant " * (name in graph.constants) + format_type(graph.tensors[name])

    return {"reads": list(map(described, layer.reads)), "writes": list(map(described, layer.writes))}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
