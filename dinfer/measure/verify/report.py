"""What a comparison found, and its verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from dinfer.formatting import shortened
from dinfer.ir.graph import Array, Graph, Layer
from dinfer.measure.verify.difference import Difference, Tolerance

Status: TypeAlias = Literal["within", "beyond", "failed", "skipped"]

NO_INPUTS = "a layer before it gave no value"


@dataclass(frozen=True)
class TensorResult:
    name: str
    difference: Difference | None
    tolerance: Tolerance | None
    reason: str | None = None
    """Why it has no difference, or no tolerance."""

    @property
    def used(self) -> float:
        return self.tolerance.used_by(self.difference) if self.tolerance and self.difference else 0.0

    def as_json(self) -> dict[str, Any]:
        judged = self.tolerance is not None
        return {
            "name": self.name,
            "status": ("beyond" if self.used > 1 else "within") if judged else "unjudged",
            "reason": self.reason,
            "tolerance_used": self.used if judged and self.used < math.inf else None,
            "difference": self.difference and self.difference.as_json(),
        }


@dataclass(frozen=True)
class LayerResult:
    layer: Layer
    companions: tuple[Layer, ...]
    """The layers that ran with it."""
    backend: str | None = None
    against: str | None = None
    tensors: tuple[TensorResult, ...] = ()
    skipped: str | None = None
    failure: str | None = None

    @property
    def worst(self) -> TensorResult | None:
        return max(self.tensors, key=lambda tensor: tensor.used, default=None)

    @property
    def used(self) -> float:
        return math.inf if self.failure else self.worst.used if self.worst else 0.0

    @property
    def status(self) -> Status:
        return (
            "failed"
            if self.failure
            else "skipped"
            if self.skipped
            else "beyond"
            if self.used > 1
            else "within"
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.layer.name,
            "op": self.layer.op,
            "origins": list(self.layer.origins),
            "with": [layer.name for layer in self.companions],
            "status": self.status,
            "reason": self.failure or self.skipped,
            "backend": self.backend,
            "against": self.against,
            "outputs": [tensor.as_json() for tensor in self.tensors],
        }


@dataclass(frozen=True)
class Evidence:
    """One layer with its values."""

    graph: Graph
    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]
    actual: Mapping[str, Array] | None
    """None if the backend failed."""


@dataclass(frozen=True)
class Report:
    backends: Sequence[str]
    against: Sequence[str]
    layers: Sequence[LayerResult]
    """In running order. Empty if both sides are the same backends, and only a cut is checked."""
    outputs: Sequence[TensorResult]
    cut: Sequence[TensorResult]
    """The outputs of the model in stages against those of the same backends uncut."""
    stages: int | None
    failure: str | None
    """Why the whole model did not run on `backends`."""
    evidence: Evidence | None
    """For the first layer that is out of tolerance."""

    @property
    def compared(self) -> list[LayerResult]:
        return [layer for layer in self.layers if not layer.skipped]

    @property
    def first(self) -> LayerResult | None:
        return next((layer for layer in self.layers if layer.used > 1), None)

    @property
    def problem(self) -> str | None:
        """Why it does not pass."""
        if self.first is not None:
            name, count = shortened(self.first.layer.name), sum(layer.used > 1 for layer in self.layers)
            return f"{name!r} is the first layer out of tolerance, of {count} in all."
        if self.failure:
            return f"The whole model fails, though no layer does alone: {self.failure}"
        if self.backends == self.against:
            if not any(tensor.tolerance for tensor in self.cut):
                return "Nothing was compared: the model was not cut, or has no output that can be judged."
        elif all(layer.backend != self.backends[0] for layer in self.compared):
            return f"No layer was compared on {self.backends[0]}."
        if beyond := next((tensor for tensor in self.cut if tensor.used > 1), None):
            return f"The output {beyond.name!r} changes when the model is cut into stages."
        if beyond := next((tensor for tensor in self.outputs if tensor.used > 1), None):
            return (
                f"The output {beyond.name!r} is out of tolerance, though no layer is alone. "
                f"Layers go wrong when they are rewritten or fused, or small errors pile up."
            )
        unreached = [layer for layer in self.layers if layer.skipped == NO_INPUTS]
        if unreached and not all(tensor.tolerance for tensor in self.outputs):
            return (
                f"Nothing checks {shortened(unreached[0].layer.name)!r} and what follows it: {NO_INPUTS}, "
                f"and not every output is judged. Give --output-tolerance, or another backend for --against."
            )
        return None

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": self.problem is None,
            "problem": self.problem,
            "backends": list(self.backends),
            "against": list(self.against),
            "stages": self.stages,
            "first": self.first and self.first.layer.name,
            "layers": [layer.as_json() for layer in self.layers],
            "outputs": [tensor.as_json() for tensor in self.outputs],
            "cut": [tensor.as_json() for tensor in self.cut],
            "failure": self.failure,
        }
