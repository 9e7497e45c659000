"""What a worker needs to hold some layers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

from dinfer.backend import Device
from dinfer.compiler.planner.carried import CarriedLayers
from dinfer.compiler.planner.estimates.costs import Costs
from dinfer.compiler.planner.settings import Constraints
from dinfer.compiler.planner.units import Unit
from dinfer.errors import ModelError
from dinfer.ir.graph import Graph, Weight
from dinfer.ir.graph.decoder import decoder_of, token_bytes

# An engine packs its weights anew, and for a moment has some of them twice: at least the largest.
_PER_WEIGHT_BYTE = 1.15
# A layer's input and output, and a copy of each on its way between workers.
_LARGEST_TENSORS = 4
# For the process itself. A limit too small to have meant that gives it only a share.
_PROCESS_BYTES, _PROCESS_SHARE = 256 << 20, 0.1
_SPARE_BYTES = 64 << 20  # of those, what is free for the copy of a weight that is being packed
# With this much to spare, a model's tensors are taken to fit without working out their shapes.
_AMPLE_BYTES = 1 << 30


class NoRoom(ModelError):
    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class Room:
    def __init__(
        self,
        graph: Graph,
        carried: CarriedLayers,
        costs: Callable[[], Costs],
        constraints: Constraints,
        reported: Callable[[str], int | None],
        device: Callable[[str], Device],
    ) -> None:
        """The memory of a backend's worker is the less of what the user has given and what it reports."""
        given = self._given = constraints.worker_memory
        self._graph, self._carried, self._costs = graph, carried, costs
        self._limit = cache(lambda backend: min(filter(None, (given, reported(backend))), default=None))
        self._weights_of = cache(self._find_weights)
        self._decoder = decoder = decoder_of(graph)
        self._gateways = constraints.gateways
        tokens = decoder.max_streams * decoder.max_context if decoder else 0
        self._caches = {state.after: tokens * token_bytes(graph, [state]) for state in graph.state if decoder}
        self._device, self._all_weights = cache(device), _need(graph.weights(), 0)
        self._whole = cache(lambda x: self._all_weights + self._for_caches([Unit(list(graph.layers))], x))

    def usable(self, backend: str) -> int | None:
        """What a worker has for models."""
        limit = self._limit(backend)
        return limit and limit - min(_PROCESS_BYTES, int(_PROCESS_SHARE * limit))

    def is_roomy(self, backend: str, copies: int = 1, requests: int = 1) -> bool:
        """Whether a worker surely holds the whole model this many times, each with a batch of `requests`."""
        usable = self.usable(backend)
        if usable is None:
            return True
        is_plain = self._given is None and requests == 1 and self._decoder is None
        if is_plain and copies * self._all_weights + _AMPLE_BYTES <= usable:
            return True
        return copies * (self._whole(backend) + requests * self._tensor_bytes) <= usable

    @cached_property
    def _tensor_bytes(self) -> int:
        return _need((), _largest_tensor(self._costs(), [Unit(list(self._graph.layers))]))

    def need(self, units: Sequence[Unit], costs: Costs, backend: str) -> int:
        weights = (weight for unit in units for weight in self._weights_of(unit))
        return _need(weights, _largest_tensor(costs, units)) + self._for_caches(units, backend)

    def cache_bytes(self, units: Iterable[Unit]) -> int:
        """Of a decoder, for the streams of all gateways."""
        written = (name for unit in units for layer in unit.layers for name in layer.writes)
        return self._gateways * sum(self._caches.get(name, 0) for name in written) if self._caches else 0

    def copies_cache(self, backend: str) -> bool:
        decoder = self._decoder
        return decoder is not None and not (decoder.in_place and self._device(backend).caches_in_place)

    def _for_caches(self, units: Iterable[Unit], backend: str) -> int:
        """A step that appends to its streams' cache has it twice, and a step is for one gateway's streams."""
        held = self.cache_bytes(units)
        return held + held // self._gateways if held and self.copies_cache(backend) else held

    def fits(self, units: Sequence[Unit], backend: str) -> bool:
        return self.is_roomy(backend) or self.need(units, self._costs(), backend) <= (
            self.usable(backend) or 0
        )

    def least_stages(self, units: Sequence[Unit], backend: str) -> int:
        return parts_from(self.reaches(units, backend))[0]

    def reaches(self, units: Sequence[Unit], backend: str) -> list[int]:
        """For each unit: the end of the longest row from it that one worker can hold."""
        if self.fits(units, backend):
            return [len(units)] * len(units)
        weights = list(map(self._weights_of, units))
        free = (self.usable(backend) or 0) - _need((), _largest_tensor(self._costs(), units))
        second_copy = _second_copy(self._largest_weight(units))
        caches = [0, *itertools.accumulate(self._for_caches([unit], backend) for unit in units)]
        held: Counter[Weight] = Counter()
        ends, end, size = [], 0, 0
        for start, own in enumerate(weights):
            while end < len(units):
                more = sum(weight.length for weight in weights[end] if not held[weight])
                room = free - (caches[end + 1] - caches[start])
                if size + more > min(room / _PER_WEIGHT_BYTE, room - second_copy):
                    break
                held.update(weights[end])
                size, end = size + more, end + 1
            if end == start:
                raise self._too_large(units, backend)
            ends.append(end)
            held.subtract(own)
            size -= sum(weight.length for weight in own if not held[weight])
        return ends

    def _find_weights(self, unit: Unit) -> set[Weight]:
        layers, constants = self._carried.with_sources(unit.layers), self._graph.constants
        read = (constants[name] for layer in layers for name in layer.reads if name in constants)
        written = {name for layer in unit.layers for name in layer.writes}
        initial = (state.initial for state in self._graph.state if state.after in written)
        return {
            *read,
            *initial,
            *(weight for layer in layers for body in layer.bodies for weight in body.weights()),
        }

    def _largest_weight(self, units: Iterable[Unit]) -> int:
        return max((weight.length for unit in units for weight in self._weights_of(unit)), default=0)

    def _too_large(self, units: Sequence[Unit], backend: str) -> NoRoom:
        costs = self._costs()
        unit = max(units, key=lambda each: self.need([each], costs, backend))
        layer = max(unit.layers, key=lambda each: self.need([Unit([each])], costs, backend))
        tensor, weight = _largest_tensor(costs, units), self._largest_weight(units)
        most = max(
            _need(self._weights_of(each), tensor, weight) + self._for_caches([each], backend)
            for each in units
        )
        needed = min(most + _PROCESS_BYTES, int(most / (1 - _PROCESS_SHARE))) + 2
        bonded = f", with the {len(unit.layers) - 1} that must stay with it," if len(unit.layers) > 1 else ""
        advice = " A smaller --max-context or --max-streams needs less." if self._decoder else ""
        return NoRoom(
            f"The model cannot be cut to fit: the layer {layer.name!r} ({layer.op}){bonded} needs a worker "
            f"with {needed:,} bytes ({needed / 2**20:,.1f} MiB), "
            f"but one for {backend} has {self._limit(backend):,}.{advice}",
            needed,
        )


def parts_from(reaches: Sequence[int]) -> list[int]:
    """For each unit, and for the end: the fewest workers that hold all from there on."""
    parts = [0] * (len(reaches) + 1)
    for index in reversed(range(len(reaches))):
        parts[index] = 1 + parts[reaches[index]]
    return parts


def _need(weights: Iterable[Weight], largest_tensor: int, largest_weight: int = 0) -> int:
    lengths = [weight.length for weight in set(weights)]
    packing = max(
        int(_PER_WEIGHT_BYTE * sum(lengths)), sum(lengths) + _second_copy(max([largest_weight, *lengths]))
    )
    return packing + _LARGEST_TENSORS * largest_tensor


def _second_copy(length: int) -> int:
    return max(length - _SPARE_BYTES, 0)


def _largest_tensor(costs: Costs, units: Iterable[Unit]) -> int:
    written = (name for unit in units for layer in unit.layers for name in layer.writes)
    return max((costs.peak_bytes.get(name, costs.bytes.get(name, 0)) for name in written), default=0)
