"""Opens up a model's own functions, so that their layers can be placed one by one."""

from collections.abc import Iterable, Iterator

from onnx import ModelProto, NodeProto, inliner

from dinfer.errors import ModelError, brief


def inline_functions(model: ModelProto) -> ModelProto:
    """A function that needs another opset stays a single layer."""
    if not model.functions or not _spell_out_defaults(model):
        return model
    try:
        inlined = inliner.inline_local_functions(model)
    except Exception as error:
        raise ModelError(f"its functions are invalid: {brief(error, 300)}") from error
    # The inliner leaves out what only a function imports. Of two imports of a domain, the last counts.
    imports = [entry for function in model.functions for entry in function.opset_import]
    inlined.ClearField("opset_import")
    inlined.opset_import.extend([*imports, *model.opset_import])
    return inlined


def _spell_out_defaults(model: ModelProto) -> bool:
    """ONNX's inliner silently drops a function's default attributes. False if they cannot be kept."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    for nodes, own_defaults in [
        (model.graph.node, ()),
        *((f.node, f.attribute_proto) for f in model.functions),
    ]:
        always_set = {"", *(attribute.name for attribute in own_defaults)}
        for node in walk(nodes):
            given = {attribute.name: attribute for attribute in node.attribute}
            for default in defaults.get((node.domain, node.op_type, node.overload), ()):
                if default.name not in given:
                    node.attribute.append(default)
                elif given[default.name].ref_attr_name not in always_set:
                    return False  # whether the default applies depends on the outer call
    return True


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes and those in their bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for body in (attribute.g, *attribute.graphs):
                yield from walk(body.node)
