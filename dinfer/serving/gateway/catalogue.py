"""The models that the coordinator has a gateway offer, and how each is scheduled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from dinfer.client.messages import UNLOADED
from dinfer.compiler.planner.settings import check_counts
from dinfer.errors import UsageError
from dinfer.ir.dialects.dialect import EqualSizes
from dinfer.serving.gateway.contract import Contract


class Labels(NamedTuple):
    file_name: str
    names: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Policy:
    max_batch: int | None = None
    """0 says that the first dimension is no batch's, where None says nothing."""
    batch_delay: float = 0.0
    """How long a request may wait for others, in seconds, as are the timeouts."""
    preferred_batches: tuple[int, ...] = ()
    """Sizes that end the wait."""
    default_priority: int = 0
    default_timeout: float | None = None
    """Of the wait in the queue."""
    timeout_limits: Literal["request", "queue", "nothing"] = "request"
    """What a request's own `timeout` applies to."""
    sequence_timeout: float = 60.0
    max_sequences: int = 1024
    labels: Mapping[str, Labels] = field(default_factory=dict)
    """By output."""
    input_formats: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, str] = field(default_factory=dict)

    @property
    def limits_queue(self) -> bool:
        return bool(self.default_timeout) or self.timeout_limits == "queue"

    def __post_init__(self) -> None:
        check_counts(max_sequences=self.max_sequences)
        if not 0 <= self.batch_delay < 1e6:
            raise UsageError(f"The batch delay must be from 0 to a million seconds, not {self.batch_delay}.")
        if not 0 < self.sequence_timeout < 1e13:
            raise UsageError(
                f"The sequence timeout must be a finite time over 0, not {self.sequence_timeout}."
            )


@dataclass(frozen=True)
class Offer:
    """One version of one model."""

    plan_id: str
    policy: Policy
    batch_rows: int | None = None
    """The most rows of a batch, from its policy or else its plan, if they are proven to be independent."""
    notes: tuple[str, ...] = ()
    equal_sizes: EqualSizes = ()
    """What that proof asks of a request."""
    outline: Mapping[str, Any] = field(default_factory=dict)
    """Of its plan, for the status page."""
    sequence_models: tuple[str, ...] = ()
    """If its file's signatures share variables, the models that they are. A sequence belongs to them all."""
    contract: Contract | None = None
    """Without one, clients see the model's own tensors."""

    @property
    def batching(self) -> bool:
        return self.batch_rows is not None

    @property
    def is_batched_unasked(self) -> bool:
        """Clients then see no sign of it."""
        return self.batching and self.policy.max_batch is None


class Absence(NamedTuple):
    name: str
    version: str
    reason: str

    @property
    def failed(self) -> bool:
        return self.reason != UNLOADED


@dataclass(frozen=True)
class Catalogue:
    offers: Sequence[Offer] = ()
    absences: Sequence[Absence] = ()
    """What the repository has, but is not served."""
