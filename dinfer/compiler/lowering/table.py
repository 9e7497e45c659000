"""A lowering: one small rule for each operator of the source dialect."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from dinfer.compiler.lowering.builder import Builder, Refusal
from dinfer.errors import ModelError, brief
from dinfer.ir.dialects.tflite.per_channel import misplaced_scales
from dinfer.ir.graph import Graph, Layer

B = TypeVar("B", bound=Builder)
Rule = Callable[[B, Layer], None]

_MISFIT = "its operands and options do not fit together"


class CannotLower(ModelError):
    """Some layers have no form in the target dialect. `reasons` has each, by the layer's name."""

    def __init__(self, graph: Graph, target: str, reasons: Mapping[str, str]) -> None:
        ops = {layer.name: layer.op for layer in graph.layers}
        lines = "".join(f"\n  {name!r} ({ops[name]}): {reason}" for name, reason in reasons.items())
        super().__init__(f"Cannot lower {len(reasons)} of the {len(ops)} layers to {target}:{lines}")
        self.reasons = reasons

    @property
    def is_misfit(self) -> bool:
        """Whether the first of them could run nowhere with these shapes, and not just in the target."""
        return next(iter(self.reasons.values())).startswith(_MISFIT)


class Lowering(Generic[B]):
    """What a backend supports is what these rules can build, so the two cannot drift apart."""

    def __init__(self, builder: type[B]) -> None:
        self.target = builder.dialect
        self.rules: dict[str, Rule[B]] = {}
        self._builder = builder

    def rule(self, *op_types: str) -> Callable[[Rule[B]], Rule[B]]:
        """Registers `function(builder, layer)`, which emits the layer's equivalent or raises a Refusal.

        It raises ValueError for a layer that is invalid, such as one whose shapes do not agree.
        Whether it refuses may not depend on the values of a constant of over 4 KiB.
        """

        def register(function: Rule[B]) -> Rule[B]:
            assert self.rules.keys().isdisjoint(op_types), f"one of {op_types} has a rule already"
            self.rules.update(dict.fromkeys(op_types, function))
            return function

        return register

    def refusals(self, graph: Graph) -> Mapping[str, str]:
        """The reason for each layer that cannot be built, by its name."""
        return self._apply(self._builder(graph, dry_run=True))

    def lower(self, graph: Graph) -> Graph:
        """The graph in the target dialect. Raises CannotLower, with every layer that was refused."""
        builder = self._builder(graph)
        if reasons := self._apply(builder):
            raise CannotLower(graph, self.target, reasons)
        return builder.finish()

    def _apply(self, builder: B) -> dict[str, str]:
        reasons = {}
        for layer in builder.source.layers:
            builder.current = layer
            if reason := self._try(builder, layer):
                reasons[layer.name] = reason
                builder.refused(layer)
        builder.current = None
        return reasons

    def _try(self, builder: B, layer: Layer) -> str | None:
        if layer.op_type not in self.rules:
            return f"no rule lowers {layer.op_type} to {self.target}"
        reason = self._run(builder, layer) or misplaced_scales(builder.source.tensors, layer)
        if reason and reason.startswith(_MISFIT) and builder.dry_run:
            return reason if all(self._run(builder, layer) for _ in builder.other_guesses(layer)) else None
        return reason

    def _run(self, builder: B, layer: Layer) -> str | None:
        try:
            self.rules[layer.op_type](builder, layer)
        except Refusal as refusal:
            return str(refusal)
        except (ArithmeticError, LookupError, ValueError) as error:  # a file can hold any nonsense
            return f"{_MISFIT} ({brief(error, 200)})"
        return None
