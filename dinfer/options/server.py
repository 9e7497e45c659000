"""The options of a server as a whole."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dinfer.options import kinds
from dinfer.options.declaring import Group, Section, option
from dinfer.options.model import ModelOptions

if TYPE_CHECKING:
    from dinfer.runtime.wire.tls import Tls


@dataclass(frozen=True, kw_only=True)
class CoordinatorOptions(Group):
    SECTION = Section.CLUSTER

    name: str | None = option(
        None,
        kinds.NAME,
        "What clients call the model.",
        unset="the file's stem, or the Network's name",
        section=Section.COMMON,
    )
    watch: bool = option(
        False, kinds.SWITCH, "Load models again when their files change.", section=Section.COMMON
    )
    load_model: str | Sequence[str] | None = option(
        None,
        kinds.MODELS,
        "Start with only these of a folder's models, and those that they have as steps. * is all of them.",
        unset="*",
        section=Section.COMMON,
    )
    ray: str | None = option(
        None,
        kinds.ADDRESS,
        "A Ray to join, or local for an embedded one.",
        unset="the Ray of this process, else RAY_ADDRESS, else local",
    )
    deployment: str | None = option(
        None,
        kinds.NAME,
        "The deployment's name. After a crash, a server with this name adopts its workers and gateways.",
        unset="the model's, on a cluster that dinfer joins itself",
    )
    gateways: int = option(1, kinds.SMALL_COUNT, "How many gateways to run, each on its own node.")
    remote: str | Sequence[str] = option(
        (), kinds.ADDRESSES, "Use the `dinfer worker` at this address. Its backend then runs only there."
    )


@dataclass(frozen=True, kw_only=True)
class GatewayOptions(Group):
    SECTION = Section.LIMITS

    host: str = option("127.0.0.1", kinds.ADDRESS, "The address to listen on.", section=Section.COMMON)
    grpc_port: int = option(
        0, kinds.PORT, "The port for gRPC. 0 takes any free port.", section=Section.COMMON
    )
    http_port: int | None = option(
        0,
        kinds.PORT_OR_NONE,
        "The port for REST. 0 takes any free port, and None is no port.",
        section=Section.COMMON,
    )
    metrics_port: int | None = option(
        None,
        kinds.PORT,
        "The port for Prometheus. 0 takes any free port, and None is no port.",
        section=Section.MONITORING,
    )
    max_request_bytes: int = option(
        1 << 30, kinds.SIZE, "Refuse a request whose tensors are larger.", flags="--max-request-size"
    )
    max_queue: int = option(1024, kinds.COUNT, "The most requests under way.")
    max_queue_bytes: int = option(
        2 << 30, kinds.SIZE, "The largest total size of the requests under way.", flags="--max-queue-size"
    )
    log_requests: bool = option(
        False, kinds.SWITCH, "Log every request, and not only those that fail.", section=Section.MONITORING
    )
    strict_readiness: bool = option(
        False,
        kinds.SWITCH,
        "Be ready only while every model is, and no load has failed.",
        section=Section.MONITORING,
    )
    tls: "Tls | None" = option(None, kinds.OBJECT, "The certificates for the public ports.")
    allow_model_control: bool = option(
        False, kinds.SWITCH, "Let clients load and unload the folder's models.", section=Section.SECURITY
    )
    allow_client_shm: bool = option(
        False,
        kinds.SWITCH,
        "Let clients on this machine pass tensors in shared memory.",
        section=Section.SECURITY,
    )


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(Group):
    SECTION = Section.WORKERS

    hang_timeout: float = option(
        300.0,
        kinds.number("more than 0 seconds", lambda seconds: seconds > 0),
        "A worker on which one run lasts this many seconds is ended.",
    )
    allow_fault_injection: bool = option(
        False, kinds.SWITCH, "Let tests add faults through dinfer.testing.", section=Section.SECURITY
    )


@dataclass(frozen=True, kw_only=True)
class AccessOptions(Group):
    SECTION = Section.SECURITY

    token_file: str | os.PathLike[str] | None = option(
        None, kinds.FILE, "A file with the token, in place of DINFER_TOKEN."
    )
    control_token_file: str | os.PathLike[str] | None = option(
        None, kinds.FILE, "A file with the control token, in place of DINFER_CONTROL_TOKEN."
    )
    insecure: bool = option(False, kinds.SWITCH, "Listen beyond loopback with no token.")
    worker_tls: str | os.PathLike[str] | None = option(
        None, kinds.FOLDER, "A folder with tls.crt, tls.key and ca.crt, for mutual TLS between workers."
    )


@dataclass(frozen=True, kw_only=True)
class ServeOptions(WorkerOptions, GatewayOptions, AccessOptions, CoordinatorOptions, ModelOptions):
    """The arguments of `dinfer.serve`, which are all the options that there are."""
