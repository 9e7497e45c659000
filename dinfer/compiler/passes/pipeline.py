"""The passes in their order, and the record of what they did."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from dinfer.backend.evaluator import Evaluator
from dinfer.compiler.passes.axes.change_layouts import change_layouts
from dinfer.compiler.passes.axes.merge_reshapes import merge_reshapes
from dinfer.compiler.passes.axes.merge_transposes import merge_transposes
from dinfer.compiler.passes.axes.move_transposes import move_transposes
from dinfer.compiler.passes.axes.transposes_to_reshapes import transposes_to_reshapes
from dinfer.compiler.passes.cancel_conversions import cancel_conversions
from dinfer.compiler.passes.clamps import form_clamps
from dinfer.compiler.passes.common_subexpressions import merge_common_subexpressions
from dinfer.compiler.passes.dead_layers import remove_dead_layers
from dinfer.compiler.passes.drop_broadcasts import drop_broadcasts
from dinfer.compiler.passes.folding.batch_norms import fold_batch_norms
from dinfer.compiler.passes.folding.constants import fold_constants
from dinfer.compiler.passes.folding.dequantize import fold_dequantize
from dinfer.compiler.passes.folding.pads import fold_pads
from dinfer.compiler.passes.identities import remove_identities
from dinfer.compiler.passes.reduce_to_fp16 import reduce_to_fp16
from dinfer.errors import UsageError
from dinfer.ir.graph import Graph

# Each round can reveal patterns and shapes for the next. The bound keeps planning linear in the layers.
MAX_ROUNDS = 6

Rewrites = Mapping[str, tuple[str, ...]]
"""For each rewrite that did something, the names of the model's layers that it changed or removed."""


@dataclass(frozen=True)
class Optimization:
    """Which passes run."""

    enabled: bool = True
    fp16: bool = False

    def __post_init__(self) -> None:
        if self.fp16 and not self.enabled:
            raise UsageError("Reducing to fp16 is a pass of the optimizer, which is turned off; drop one.")


def optimize(graph: Graph, evaluator: Evaluator, settings: Optimization) -> tuple[Graph, Rewrites]:
    if not settings.enabled:
        return graph, {}
    passes: dict[str, Callable[[Graph], Graph]] = {
        "remove dead layers": remove_dead_layers,
        "remove identities": remove_identities,
        "fold constants": partial(fold_constants, evaluator=evaluator),
        "fold dequantize": partial(fold_dequantize, evaluator=evaluator),
        "merge common subexpressions": merge_common_subexpressions,
        "cancel conversions": cancel_conversions,
        "drop broadcasts": drop_broadcasts,
        "form clamps": form_clamps,
        "move transposes": move_transposes,
        "merge transposes": merge_transposes,
        "change layouts": change_layouts,
        "transposes to reshapes": transposes_to_reshapes,
        "merge reshapes": merge_reshapes,
        "fold pads": fold_pads,
        "fold batch norms": fold_batch_norms,
    }
    record = _Record(graph)
    for _ in range(MAX_ROUNDS):
        before = graph
        for name, rewrite in passes.items():
            graph = record.apply(name, rewrite, graph)
        if graph is before:
            break
    graph = record.apply("remove dead layers", remove_dead_layers, graph)
    if settings.fp16:
        graph = record.apply("reduce to fp16", reduce_to_fp16, graph)
    return graph, {name: tuple(layers) for name, layers in record.touched.items() if layers}


class _Record:
    def __init__(self, model: Graph) -> None:
        self._names = {layer.name for layer in model.layers}
        self.touched: dict[str, dict[str, None]] = {}
        self._settled: dict[str, Graph] = {}  # for each pass, the last graph that it left as it was

    def apply(self, name: str, rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
        result = graph if self._settled.get(name) is graph else rewrite(graph)
        if result is graph:
            self._settled[name] = graph
            return graph
        # A layer that was only reconnected still has the very tuple of origins that it had.
        origins = {layer.name: layer.origins for layer in result.layers}
        changed = (layer.name for layer in graph.layers if origins.get(layer.name) is not layer.origins)
        self.touched.setdefault(name, {}).update(dict.fromkeys(filter(self._names.__contains__, changed)))
        return result
