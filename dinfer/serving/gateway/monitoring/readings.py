"""What the metrics and the page are made from."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dinfer.runtime.signature import Signature
from dinfer.runtime.wire.generated import control_pb2 as pb
from dinfer.serving.gateway.catalogue import Absence, Offer
from dinfer.serving.gateway.monitoring.statistics import Statistics

if TYPE_CHECKING:
    from dinfer.serving.generation.totals import Totals


class ModelReading(NamedTuple):
    status: pb.StatusReply.Model
    offer: Offer
    signature: Signature
    statistics: Statistics
    in_flight: int
    streams: "Totals | None" = None
    """Of a language model."""


class Reading(NamedTuple):
    """The figures of one moment. They are copies, so another thread may take its time over them."""

    status: pb.StatusReply
    models: Sequence[ModelReading]
    failed_loads: Sequence[Absence]
    unserved: Mapping[str, int]
    totals: Mapping[tuple[str, str], Statistics]
    """By name and version, with those that were removed lately."""
