"""Applies a rewrite of whole models to the bodies of If, Loop and Scan."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dinfer.errors import ModelError
from dinfer.ir.dialects.onnx.shapes import infer
from dinfer.ir.graph import Graph, Layer


def with_rewritten_bodies(
    graph: Graph,
    layer: Layer,
    applies: Callable[[Graph], bool],
    rewrite: Callable[[Graph], Graph],
    details: Mapping[str, Any],
) -> Layer:
    """Each body is seen as a model with these `details`, whose inputs include what it captures."""

    def rewritten(body: Any) -> Any:
        if not isinstance(body, Graph):
            return body
        own = {*body.inputs, *body.constants, *body.producers}
        captured = {name: graph.tensors[name] for name in layer.captures if name not in own}
        tensors = {**body.tensors, **captured}
        alone = replace(body, inputs=(*body.inputs, *captured), tensors=tensors, details=details)
        if applies(alone):
            # A body's tensors have no types until it is inferred, and its inputs need not have any either.
            with contextlib.suppress(ModelError):
                alone = rewrite(infer(alone))
                return replace(alone, inputs=body.inputs, details=body.details)
        return body

    if not layer.bodies:
        return layer
    return replace(layer, attributes={key: rewritten(value) for key, value in layer.attributes.items()})
