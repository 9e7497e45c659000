"""The models that the coordinator has a gateway offer, and how each is scheduled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dinfer.client.messages import UNLOADED
from dinfer.ir.dialects.dialect import EqualSizes
from dinfer.options.model import SchedulingOptions
from dinfer.serving.gateway.contract import Contract

if TYPE_CHECKING:
    from dinfer.serving.generation.files import Generation


class LabelFile(NamedTuple):
    file_name: str
    names: tuple[str, ...]


class Control(NamedTuple):
    """An input that the gateway makes for each step of a sequence. Clients do not see it."""

    tensor: str
    kind: Literal["start", "end", "ready", "id"]
    datatype: str
    """As the protocol names it."""
    shape: tuple[int, ...]
    """It has one element."""
    values: tuple[bytes, bytes] = (b"", b"")
    """That element for false and for true, unless it is the sequence's id."""


class Step(NamedTuple):
    """One model's place in an ensemble."""

    model: str
    version: str
    """Empty for its newest."""
    inputs: Mapping[str, str]
    """From the model's name for each tensor to the ensemble's, as are the outputs."""
    outputs: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Policy(SchedulingOptions):
    max_batch: int | None = None
    """0 says that the first dimension is no batch's, where None says nothing."""
    preferred_batches: tuple[int, ...] = ()
    """Sizes that end the wait."""
    default_priority: int = 0
    default_timeout: float | None = None
    """Of the wait in the queue, in seconds."""
    timeout_limits: Literal["request", "queue", "nothing"] = "request"
    """What a request's own `timeout` applies to."""
    labels: Mapping[str, LabelFile] = field(default_factory=dict)
    """By output."""
    input_formats: Mapping[str, str] = field(default_factory=dict)
    parameters: Mapping[str, str] = field(default_factory=dict)
    needs_sequence: bool = False
    """Whether a request with no sequence_id is refused."""
    controls: tuple[Control, ...] = ()
    decoupled: bool = False
    """Whether it gives any number of answers to a request."""
    generates: bool = False
    """Whether it is dinfer's own text generation, which takes OpenAI's requests too."""
    steps: tuple[Step, ...] = ()
    """Of an ensemble, in the order of its configuration."""
    takes_made_up_inputs: bool = True
    """Whether a trial may give it inputs that its own files do not have."""

    @property
    def limits_queue(self) -> bool:
        return bool(self.default_timeout) or self.timeout_limits == "queue"


class Origin(NamedTuple):
    sha256: str = ""
    """Of a version's files, if it has any."""
    loaded_at: float = 0
    load_seconds: float = 0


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
    generation: "Generation | None" = None
    """Of a language model, whose plan then takes steps, and not its clients' requests."""
    origin: Origin = field(default_factory=Origin)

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


class Replicas(NamedTuple):
    least: int
    most: int

    def __str__(self) -> str:
        return str(self.least) if self.least == self.most else f"{self.least}:{self.most}"


class Pins(NamedTuple):
    """What clients have set for a model, in place of what its files and the server's flags say."""

    version: str | None = None
    """The newest to serve."""
    replicas: Replicas | None = None


@dataclass(frozen=True)
class Catalogue:
    offers: Sequence[Offer] = ()
    absences: Sequence[Absence] = ()
    """What the repository has, but is not served."""
    requested: Mapping[str, tuple[str, Pins]] = field(default_factory=dict)
    """For the next coordinator, as is the next: the models that clients have loaded, with any config."""
    unloaded: frozenset[str] = frozenset()
