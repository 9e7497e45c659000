"""Runs one layer with `onnx.reference`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from dinfer.errors import brief
from dinfer.ir.dialects.onnx.writer import split_op, to_node
from dinfer.ir.graph import Graph, Layer
from dinfer_workers.backends.reference.compiler import Scope
from dinfer_workers.backends.reference.kernel import Kernel, Refusal, Site, kernel_table, require
from dinfer_workers.backends.reference.onnx_kernels.common.evaluator_limits import refuse_beyond_limits

_SCALAR_KINDS = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING)


def opset(site: Site) -> int:
    version: int = site.model_details["opsets"][split_op(site.layer)[0]]
    return version


def evaluated(site: Site) -> Kernel:
    """The builder for every operator that has none of its own. The others may hand cases on to it."""
    refuse_beyond_limits(site, opset(site))
    return _evaluated(site, site.layer, site.model_details["opsets"])


def evaluated_as(site: Site, op_type: str, version: int, options: Mapping[str, Any] | None = None) -> Kernel:
    """The layer's operands, given to another of ONNX's own operators or to another version of it."""
    layer = replace(site.layer, op=f"onnx.{op_type}", attributes=site.options if options is None else options)
    return _evaluated(site, layer, {"": version})


def _evaluated(site: Site, layer: Layer, opsets: Mapping[str, int]) -> Kernel:
    domain, op_type = split_op(layer)
    functions: list[ReferenceEvaluator | FunctionProto] = []
    try:
        if onnx.defs.has(op_type, opsets[domain], domain):
            layer = _with_own_defaults(layer, onnx.defs.get_schema(op_type, opsets[domain], domain))
        else:
            functions += _load_functions(layer, site.model_details.get("functions", ()))
        graph = GraphProto(node=[to_node(layer)])
        evaluator = ReferenceEvaluator(graph, dict(opsets), functions)
    except Refusal:
        raise
    except Exception as error:  # it reports what it lacks with errors of many types
        raise Refusal(f"onnx.reference cannot run {layer.op_type}: {brief(error, 200)}") from error
    names, wanted = layer.inputs + layer.captures, list(layer.writes)

    def run(*operands: Any) -> tuple[Any, ...]:
        try:
            results = iter(evaluator.run(wanted, dict(zip(names, operands, strict=True))))
        except Exception as error:
            raise _root_cause(error) from None
        return tuple(next(results) if name else None for name in layer.outputs)

    return run


def _with_own_defaults(layer: Layer, schema: onnx.defs.OpSchema) -> Layer:
    """onnx.reference takes defaults from the newest version, and fails on opset 1's hint about memory."""
    newest = onnx.defs.get_schema(schema.name, domain=schema.domain).attributes
    defaults = {
        name: onnx.helper.get_attribute_value(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type in _SCALAR_KINDS
        and name in newest
        and attribute.default_value != newest[name].default_value
    }
    attributes = {**defaults, **layer.attributes}
    attributes.pop("consumed_inputs", None)
    return replace(layer, attributes=attributes)


def _root_cause(error: BaseException) -> BaseException:
    """onnx.reference wraps NumPy's errors in TypeError, and raises RuntimeError for unfit operands."""
    while error.__cause__ is not None:
        error = error.__cause__
    return ValueError(str(error)) if type(error) in (RuntimeError, AssertionError) else error


def _load_functions(layer: Layer, serialized: Iterable[bytes]) -> list[ReferenceEvaluator]:
    """The model's function that the layer calls, after those that it calls in turn."""
    defined: dict[tuple[str, str], list[FunctionProto]] = {}
    for function in map(FunctionProto.FromString, serialized):
        defined.setdefault((function.domain, function.name), []).append(function)
    require(split_op(layer) in defined, f"there is no kernel for {layer.op_type}")
    loaded: dict[tuple[str, str], ReferenceEvaluator] = {}

    def load(key: tuple[str, str]) -> None:
        if key in loaded or key not in defined:
            return
        function, *overloads = defined.pop(key)
        require(not overloads, f"the function {function.name!r} is overloaded, which is not implemented")
        used = {(node.domain, node.op_type) for node in _walk(function.node)}
        for callee in used:
            load(callee)
        own = [_adapter(*op) for op in used if _has_own_kernel(*op)]
        loaded[key] = ReferenceEvaluator(function, functions=list(loaded.values()), new_ops=own)

    load(split_op(layer))
    return list(loaded.values())


def _walk(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _walk(attribute.g.node)


def _op_type(domain: str, name: str) -> str:
    return f"{domain}:{name}" if domain else name


def _has_own_kernel(domain: str, name: str) -> bool:
    """A function's bodies are not dinfer's graphs, so its control flow is left to onnx.reference."""
    require(
        name not in ("Loop", "Scan"), f"{name} inside a function that cannot be inlined is not implemented"
    )
    return name != "If" and _op_type(domain, name) in kernel_table("onnx").builders


def _adapter(domain: str, name: str) -> type[OpRun]:
    """One of dinfer's own kernels, for onnx.reference to call from inside a function."""

    def run(self: OpRun, *operands: Any, **attributes: Any) -> tuple[Any, ...]:
        node = self.onnx_node
        # Only now are the attributes that the function's caller passes on known.
        given: Mapping[str, Any] = {
            item.name: _plain(attributes[item.name])
            for item in node.attribute
            if attributes[item.name] is not None
        }
        layer = Layer(
            node.name, f"onnx.{_op_type(domain, name)}", tuple(node.input), tuple(node.output), given
        )
        model = Graph("onnx", "", (), (), (), {}, details={"opsets": self.run_params["opsets"]})
        results = kernel_table("onnx").build(Site(layer, Scope(model, {})))(*operands)
        return results if isinstance(results, tuple) else (results,)

    return type(name, (OpRun,), {"op_domain": domain, "_run": run})


def _plain(value: Any) -> Any:
    """An attribute as the dialect's reader would give it."""
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.encode() if isinstance(value, str) else value
