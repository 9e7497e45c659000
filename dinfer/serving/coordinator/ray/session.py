"""This process's connection to Ray, shared by all its servers."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

from dinfer._core import remove_abandoned_memory
from dinfer.errors import UnavailableError, UsageError, brief
from dinfer.runtime.wire.address import split_address
from dinfer.serving.coordinator.ray.embedded import EmbeddedRay, import_ray
from dinfer.serving.coordinator.threads import in_background

logger = logging.getLogger(__name__)

EMBEDDED = "local"
_GOODBYE_SECONDS = 1.0
_RECONNECT_VARIABLE, _RECONNECT_SECONDS = "RAY_gcs_rpc_server_reconnect_timeout_s", 30 * 24 * 3600


class _Session:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Only a server that starts or closes waits for it, and that must wait for Ray in any case."""
        self.users = 0
        self.address: str | None = None  # None while the Ray is the caller's own
        self.cleanup = contextlib.ExitStack()
        self.early: EmbeddedRay | None = None


_session = _Session()


@contextlib.contextmanager
def starting_early(address: str | None) -> Iterator[None]:
    """If a session would need an embedded Ray, that starts now. It is ended unless a session takes it."""
    own = None
    try:
        with _session.lock:
            if not _session.users and not _session.early and ray_address(address) == EMBEDDED:
                own = _session.early = EmbeddedRay()
        yield
    finally:
        with _session.lock:
            if own is not None and own is _session.early:
                _session.early = None
                own.close()


@contextlib.contextmanager
def ray_session(address: str | None = None) -> Iterator[bool]:
    """Uses the Ray that this process has, or else joins or starts one. Gives whether it is embedded."""
    with _session.lock:
        if not _session.users:
            _connect(address)
        elif not is_running():
            raise UsageError("Ray was shut down under a dinfer server. Close that server first.")
        if address not in (None, _session.address) and address not in ("auto", _own_address()):
            raise UsageError(
                f"This process already has a Ray, so it cannot use {address!r}; leave `ray` out."
            )
        _session.users += 1
    try:
        yield _session.address == EMBEDDED
    finally:
        with _session.lock:
            _session.users -= 1
            if not _session.users:
                _session.cleanup.close()
            remove_abandoned_memory()


def ray_address(given: str | None) -> str | None:
    """The Ray that a session would join or start. None if this process has one already."""
    return None if is_running() else given or os.environ.get("RAY_ADDRESS") or EMBEDDED


def is_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _own_address() -> str:
    return str(sys.modules["ray"].get_runtime_context().gcs_address)


def _connect(address: str | None) -> None:
    if (address := ray_address(address)) is None:
        _session.address = None
        return
    logger.info("Starting Ray" if address == EMBEDDED else f"Joining the Ray at {address}")
    with contextlib.ExitStack() as cleanup:
        if address == EMBEDDED:
            embedded, _session.early = _session.early or EmbeddedRay(), None
            cleanup.callback(embedded.close)
            target = cleanup.enter_context(embedded.joining())
        else:
            target = _checked(address)
        import_ray()
        import ray
        from ray._private import ray_logging

        if "RAY_DEDUP_LOGS" not in os.environ:  # it drops a line if another worker's differs only in numbers
            ray_logging.RAY_DEDUP_LOGS = False  # type: ignore[attr-defined]
        try:
            with _keeping_sigterm_handler(), _waiting_for_head(address != EMBEDDED):
                ray.init(target, logging_level=logging.ERROR)
        except Exception as error:
            if target == "auto" and "Could not find any running Ray" in str(error):  # it names Ray's own flag
                raise UnavailableError(
                    "No Ray is running on this machine. Run this on one of the cluster's nodes."
                ) from error
            raise UnavailableError(f"Cannot join the Ray at {target}: {brief(error, 400)}") from error
        cleanup.callback(ray.shutdown if address == EMBEDDED else _leave)
        _session.address, _session.cleanup = address, cleanup.pop_all()


def _leave() -> None:
    """`ray.shutdown` would wait with no limit for the head to take note, unless these are closed already."""
    import ray
    from ray._private.worker import global_worker

    for name in ("gcs_error_subscriber", "gcs_log_subscriber"):
        if ray.is_initialized() and (subscriber := getattr(global_worker, name, None)):
            in_background("goodbye", subscriber.close).join(_GOODBYE_SECONDS)
    ray.shutdown()


def _checked(address: str) -> str:
    """Ray would go on trying a dead address for minutes."""
    if address != "auto" and "://" not in address:
        try:
            socket.create_connection(split_address(address), timeout=5).close()
        except OSError as error:
            raise UnavailableError(f"Cannot reach a Ray at {address}: {error.strerror or error}.") from None
    return address


@contextlib.contextmanager
def _waiting_for_head(is_wanted: bool) -> Iterator[None]:
    """Ray would end this process after 60 s without a head, though its node may have been told to wait."""
    if not is_wanted or _RECONNECT_VARIABLE in os.environ:
        yield
        return
    os.environ[_RECONNECT_VARIABLE] = str(_RECONNECT_SECONDS)
    try:
        sys.modules["ray"]._config.initialize("")  # it has read the environment when it was imported
        yield
    finally:
        del os.environ[_RECONNECT_VARIABLE]


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` replaces the program's handler with its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
