"""Sends requests to one version as a client would, whether or not it is on offer. Nothing counts them."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dinfer import _core
from dinfer.errors import DeadlineError, Error, InputError, ModelError, TooLargeError, UnavailableError
from dinfer.ir.graph import STRING, Array
from dinfer.ir.graph.strings import pack_strings
from dinfer.runtime.wire.datatypes import DTYPES
from dinfer.runtime.wire.loop import run_on_loop
from dinfer.serving.gateway.catalogue import Catalogue, Control, Offer
from dinfer.serving.gateway.models import Models, Served
from dinfer.serving.gateway.routing import Routing
from dinfer.serving.gateway.trials.made_up import REFUSALS, Tensors

MOST_AT_ONCE = 64


class AbsentCallee(UnavailableError):
    """A Python model has called one that is not loaded, and may do better once that is."""


class Runner:
    def __init__(
        self, core: _core.Gateway, routing: Routing, offer: Offer, others: Sequence[Offer], given: Tensors
    ) -> None:
        """`others` are the models that it may use. `given` may have values for its control inputs."""
        self._core, routes = core.for_trials(), routing.table.plans[offer.plan_id]
        self._models, wiring, policy = Models(self._core, routing), routes.wiring, offer.policy
        self.replicas = max(map(len, routes.replicas), default=1)
        self._is_graph = not (wiring.is_program or policy.steps)
        names = {wiring.signature.input_names.get(name, name): name for name in given}
        self._controls = {names[each.tensor] for each in policy.controls if each.tensor in names}
        # Outside a sequence, a graph starts from its initial state, and has defaults for its control inputs.
        controls = tuple(
            _fixed(each, given[names[each.tensor]]) if each.tensor in names else each
            for each in policy.controls
            if each.tensor in names or not self._is_graph
        )
        policy = replace(policy, controls=controls, needs_sequence=False, max_sequences=2 * MOST_AT_ONCE)

        def is_replaced(other: Offer) -> bool:
            own = routing.table.plans[other.plan_id].wiring
            return (own.name, own.version) == (wiring.name, wiring.version)

        async def offer_all() -> None:
            offers = [replace(offer, policy=policy), *(each for each in others if not is_replaced(each))]
            self._models.update(Catalogue([_unqueued(each) for each in offers]))

        run_on_loop(offer_all())
        self.served = self._models.find(wiring.name, wiring.version)
        self._parts = self._with_steps(self.served)
        self.has_script = any(each.wiring.is_program for each in self._parts)
        self._has_text_ids = any(
            (control.kind, control.datatype) == ("id", "BYTES")
            for each in self._parts
            for control in each.offer.policy.controls
        )

    @property
    def takes_made_up_inputs(self) -> bool:
        return all(each.offer.policy.takes_made_up_inputs for each in self._parts)

    @property
    def may_take_a_slot(self) -> bool:
        """Whether a run could take the place of a client's sequence, or of its stream of text."""
        return not self._is_graph and any(each.wiring.stateful or each.front for each in self._parts)

    def is_refusal(self, error: Error) -> bool:
        """Whether a run that failed so has ended, and may only have had inputs that do not suit it."""
        if isinstance(error, TooLargeError) and self.served.offer.policy.decoupled:
            return False  # it may still be sending
        if self.has_script:  # which answers with any code that it likes, but for those of a crash or a hang
            return not isinstance(error, ModelError | DeadlineError)
        return isinstance(error, REFUSALS)

    @property
    def takes_batches(self) -> bool:
        policy = self.served.offer.policy
        return self._is_graph and (policy.max_batch or 0) > 1 and not self.served.wiring.stateful

    def run(self, inputs: Tensors, replica: int, deadline: float) -> Tensors:
        """The answers of a decoupled model are joined along their first dimension."""
        wiring = self.served.wiring
        number = 1 + secrets.randbelow(2**31 - 1)  # which every type of id can hold
        sequence = (
            0 if self._is_graph or not wiring.stateful else str(number) if self._has_text_ids else number
        )
        sent = {name: array for name, array in inputs.items() if name not in self._controls}
        try:
            seconds = deadline - time.monotonic()
            answers = self._core.try_out(wiring.name, wiring.version, sent, sequence, replica, seconds)
        except Error as error:
            raise AbsentCallee(str(error)) if self._core.unserved() else error from None
        names = dict.fromkeys(name for answer in answers for name in answer)
        return {name: _joined([answer[name] for answer in answers if name in answer]) for name in names}

    def _with_steps(self, served: Served) -> list[Served]:
        steps = (self._models.find(step.model, step.version) for step in served.offer.policy.steps)
        return [served, *(each for step in steps for each in self._with_steps(step))]


def _unqueued(offer: Offer) -> Offer:
    """A queue would choose the replica, and try a crash again and again."""
    policy = replace(offer.policy, default_timeout=None, timeout_limits="nothing")
    return replace(offer, policy=policy, batch_rows=None)


def _fixed(control: Control, value: Array) -> Control:
    if value.size != 1 or value.dtype != DTYPES[control.datatype]:
        raise InputError(f"The control input {control.tensor!r} takes one {control.datatype} value.")
    data = pack_strings(value) if value.dtype == STRING else value.tobytes()
    return control._replace(kind="ready", values=(data, data))


def _joined(parts: Sequence[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    fit = all(part.ndim and part.shape[1:] == parts[0].shape[1:] for part in parts)
    return np.concatenate(parts, axis=0 if fit else None)
