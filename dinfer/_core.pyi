"""The data plane, which is built from `core/`. Tables go in, and counters and events come out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from dinfer.errors import Error
from dinfer.ir.graph import Array
from dinfer.runtime.partition import LoadedPartition
from dinfer.runtime.program import Program
from dinfer.runtime.telemetry.spans import Span
from dinfer.runtime.wire.tls import Tls
from dinfer.runtime.wiring import Wiring
from dinfer.serving.gateway.catalogue import Offer
from dinfer.serving.gateway.ports import Port
from dinfer.serving.gateway.settings import GatewaySettings

LATENCY_BOUNDS_NS: list[int]

def start_threads(count: int) -> None:
    """For sockets. It counts only before their first use, which would start one."""

def remove_abandoned_memory() -> None:
    """Removes the shared memory of processes that were killed."""

class Links:
    """The hosts and drivers that can be reached, by id. New ones are all in this process."""

    def __contains__(self, peer_id: str) -> bool: ...
    def close(self) -> None: ...

class Mesh:
    """Links to other processes. One host or one executor joins them under the mesh's id."""

    id: str
    links: Links
    live_handles: int
    handles_sent: dict[str, int]
    def __init__(self, token: str, tls: Tls | None) -> None: ...
    def start(self, host: Host | None = None) -> None: ...
    def call(self, address: str, method: str, request: bytes, seconds: float) -> Future[bytes]: ...
    def dial(self, address: str) -> Future[None]:
        """Links to that worker if there is no link yet, and again whenever that breaks."""
    def forget(self, address: str) -> Future[None]: ...
    def close(self) -> None: ...

class Exchange:
    """One request to a program, until its last answer. Any thread may use it. Dropping it fails it."""

    id: str
    sequence_id: int | str
    """0 outside a sequence."""
    starts: bool
    ends: bool
    slot: int
    """Which of the program's slots its sequence has."""
    parameters: str
    """Those that the protocol gives no meaning, as a JSON object."""
    timeout: int
    """In microseconds, as its client gave it."""
    outputs: list[str]
    """Those that are asked for. Others are not sent."""
    is_cancelled: bool
    """Also once its deadline has passed."""
    has_ended: bool
    has_room: bool
    """Whether a part or the end could be sent without waiting."""
    leads_back: bool
    """Whether it may come from a call of its own program's, which then waits for it."""
    def is_model_ready(self, model: str, version: str) -> bool: ...
    def take_inputs(self) -> dict[str, Array]:
        """Once. They are read-only views, and may hold shared memory."""
    def send(self, outputs: dict[str, Array]) -> None:
        """A part of the answer. It waits for a slow reader, and does nothing once nobody wants it."""
    def finish(self, outputs: dict[str, Array] | None) -> None:
        """With None the answer has had its last part. The arrays are copied or sent before it returns."""
    def fail(self, error: Error) -> None:
        """Like `finish`, it does nothing to one that has ended."""

class ProgramThread:
    """The thread that makes it, for a program to run on."""

    def serve(self) -> None:
        """On that thread, until it is stopped."""
    def stop(self) -> None: ...

class ModelCall:
    """A request from a program to another model. Dropping it cancels it."""

    def __init__(
        self,
        callers: Sequence[Exchange],
        model: str,
        version: str,
        inputs: dict[str, Array],
        outputs: Sequence[str],
        id: str,
        parameters: str,
        takes_parts: bool,
    ) -> None:
        """It is made for `callers`, of which there must be one. It has their latest deadline and their trace,
        and is cancelled when they all are. `parameters` is the JSON of the protocol's, or empty."""
    def next(self) -> dict[str, Array] | None:
        """Waits for the answer, or its next part, without the GIL. None follows the last, which may be
        empty. Raises an Error."""
    def cancel(self) -> None: ...

class Host:
    queued: int
    live_sequences: int
    def __init__(
        self, peer_id: str, links: Links, backend: str, concurrency: int, lane_per_model: bool
    ) -> None: ...
    def load(self, partition: LoadedPartition) -> None: ...
    def load_program(self, model: str, plan_id: str, program: Program) -> None: ...
    def unload(self, plan_id: str) -> None: ...
    def close(self) -> None: ...
    def totals(self, plan_id: str, index: int) -> tuple[int, int, int, int, int]: ...
    def listen(self, listener: Callable[[Sequence[Span]], None] | None, layers: bool) -> None: ...
    def begin_stopping(self) -> None: ...
    def beat(self) -> None:
        """A pause in these calls says that a run is holding the GIL."""
    def blockage(self) -> tuple[float, tuple[float, float] | None] | None:
        """The age of the oldest run. If one is in others' way and unwanted: its age, and what is slow."""

class Plan:
    requests: int
    sequences: int

class Executor:
    retries: int
    def __init__(self, peer_id: str, links: Links, served: bool = False) -> None: ...
    def plan(self, wiring: Wiring) -> Plan: ...
    def route(self, plan: Plan, replicas: Sequence[Sequence[str]] | None, problem: str = "") -> None:
        """With None, the plan is unloaded."""
    def pair(self, plan: Plan, partners: Mapping[str, Mapping[int, Sequence[str]]]) -> None: ...
    def locate(self, machines: Mapping[str, str], has_rivals: bool) -> None: ...
    def hosts_in_use(self, plan: Plan) -> list[str]: ...
    def run(
        self,
        plan: Plan,
        inputs: dict[str, Array],
        outputs: Iterable[str],
        sequence: str = "",
        *,
        retry: Literal["never", "transient", "trial"] = "transient",
        replica: int = 0,
        traced: bool = False,
        layers: bool = False,
        report: Callable[[int, list[Span]], None] | None = None,
    ) -> dict[str, Array]:
        """On this thread, where it can be. However it ends, `report` is given its compute time and spans."""
    def sequence_hosts(self) -> list[str]: ...
    def end_sequence(self, plan: Plan, sequence: str) -> None: ...

class Counters:
    def totals(self) -> dict[str, Any]: ...
    def lately(self, seconds: float) -> list[int]:
        """The requests that were answered, the faults and the clients' mistakes. It keeps a minute's."""
    def last_error(self) -> tuple[float, str, str, bool, bool] | None: ...

class Model:
    @property
    def counters(self) -> Counters: ...

class Gateway:
    def __init__(self, executor: Executor, settings: GatewaySettings) -> None: ...
    def model(
        self,
        plan: Plan,
        offer: Offer,
        sides: tuple[Sequence[Port], Sequence[Port]],
        stateful: bool,
        queues: bool,
        earlier: Counters | None,
    ) -> Model:
        """It goes on with the totals of an earlier load of its version."""
    def for_trials(self) -> Gateway:
        """One with its own models, counters and sequences, and no port."""
    def try_out(
        self,
        model: str,
        version: str,
        inputs: dict[str, Array],
        sequence: int | str,
        replica: int,
        seconds: float,
    ) -> list[dict[str, Array]]:
        """Waits for all its answers. Unless `sequence` is 0, the request starts and ends one."""
    def offer(self, models: Sequence[Model], absences: Mapping[str, str]) -> None:
        """Of each name, the newest version comes first."""
    def find(self, name: str, version: str) -> str:
        """The id of its plan."""
    def readiness(self, model: Model, plan: Plan) -> tuple[bool, str]:
        """Whether every stage has a worker, and why it takes no requests if there is another reason."""
    def sequence_hosts(self) -> list[str]: ...
    def admission(self) -> tuple[int, int]:
        """The requests in flight, and those refused so far."""
    def unserved(self) -> dict[str, int]: ...
    def take_ended(self) -> tuple[list[tuple[Any, ...]], int]:
        """The fields of each `Ended`, and how many were left out."""
    def register_region(self, name: str, key: str, offset: int, byte_size: int) -> None: ...
    def unregister_region(self, name: str) -> None: ...
    def regions(self, name: str) -> list[tuple[str, str, int, int]]: ...

class Call:
    """A gRPC call for a Python handler."""

    method: str
    seconds_left: float | None
    def read(self, only: bool = False) -> Future[bytes | None]:
        """With `only`, it fails unless the call has exactly one message."""
    def write(self, message: bytes) -> Future[None]: ...
    def finish(self, error: Error | None) -> None: ...
    def ended(self) -> Future[None]: ...

class HttpCall:
    route: int
    arguments: list[str]
    body: bytes
    def respond(self, status: int, headers: Sequence[tuple[str, str]], body: bytes) -> None: ...
    def fail(self, error: Error) -> None: ...

class Server:
    """Each `serve_` duplicates the descriptor of a listening socket. `on_call` must return at once."""

    def __init__(
        self, token: str | None, control_token: str | None, max_message_bytes: int, patience: float
    ) -> None: ...
    def serve_clients(
        self, socket: int, tls: Tls | None, on_call: Callable[[Call], None], gateway: Gateway | None
    ) -> None: ...
    def serve_peers(
        self, socket: int, tls: Tls | None, on_call: Callable[[Call], None], mesh: Mesh
    ) -> None: ...
    def serve_http(
        self,
        socket: int,
        tls: Tls | None,
        on_call: Callable[[HttpCall], None],
        gateway: Gateway,
        routes: Sequence[tuple[str, str, str]],
    ) -> None: ...
    def limit_age(self, seconds: float) -> None: ...
    def set_accepting(self, is_accepting: bool) -> None: ...
    def leave(self, grace: float) -> Future[None]:
        """Before `stop`: closes the ports and asks clients to go, but serves all that they send."""
    def stop(self, grace: float) -> Future[None]: ...
