"""LiteRT's detector leaves the places after its last detection unset, where an earlier request's remain."""

from collections.abc import Mapping
from typing import NamedTuple

from flatbuffers import flexbuffers

from dinfer.ir.graph import Array, Graph

DETECTOR = "CUSTOM:TFLite_Detection_PostProcess"


class Detections(NamedTuple):
    """The names of a detector's results."""

    tables: tuple[str, ...]
    number: str
    places_each: int

    def clear_unused(self, results: Mapping[str, Array]) -> None:
        used = int(results[self.number].item()) * self.places_each
        for name in self.tables:
            results[name][:, used:] = 0


def detections_of(graph: Graph) -> list[Detections]:
    found = []
    for layer in graph.layers:
        if layer.op_type == DETECTOR:
            options = flexbuffers.Loads(layer.attributes["custom_options"])
            places = 1 if options.get("use_regular_nms") else int(options["max_classes_per_detection"])
            tables = tuple(name for name in layer.outputs[:3] if name in graph.outputs)
            found.append(Detections(tables, layer.outputs[3], places))
    return found
