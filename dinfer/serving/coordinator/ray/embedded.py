"""A Ray that stays on this machine.

By default Ray listens on every interface, asks cloud metadata addresses where it is, and reports usage.
"""

import contextlib
import importlib
import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dinfer.errors import UnavailableError, brief
from dinfer.machine import available_cores, full_disk
from dinfer.runtime.wire.tokens import new_token
from dinfer.serving.coordinator.ray import head

_LOOPBACK_ONLY = {
    # Despite its name this works on Linux. Without it Ray finds its address by a route to a public server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, each worker reinstalls the project
}
_UNLESS_SET = {
    "GRPC_VERBOSITY": "ERROR",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the gateway and the workers
    # Upkeep for many nodes, tasks and objects takes CPU time from the engines. This Ray has a few actors.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_report_worker_backlog_interval_ms": "10000",
    # Ray looks for new log files ten times a second, and keeps to this interval only above the threshold.
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "0.25",  # less than a worker takes to start
}
# Ray's sockets lie deep in its folder, and a socket's path may have 107 bytes.
_LONGEST_TEMP_PATH = 20


class EmbeddedRay:
    """It begins to start at once, and can be closed at any moment."""

    def __init__(self) -> None:
        self._settings = {**_LOOPBACK_ONLY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": new_token()}
        if full := full_disk():
            raise UnavailableError(f"The embedded Ray cannot start. {full} TMPDIR names another folder.")
        short_enough = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
        with contextlib.ExitStack() as cleanup:
            folder = tempfile.mkdtemp(prefix="dinfer-", dir=None if short_enough else "/tmp")
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            # With this file in its home, Ray takes the cloud to be known and asks no metadata address.
            Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
            _link_home(Path(folder))
            private_home = {
                "HOME": folder,
                "PYTHONUSERBASE": site.getuserbase(),
                "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            }
            self._log = cleanup.enter_context(tempfile.TemporaryFile("w+"))
            self._head = subprocess.Popen(
                [sys.executable, "-P", "-m", head.__name__, folder, str(available_cores())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                text=True,
                env={**_UNLESS_SET, **os.environ, **self._settings, **private_home},
                start_new_session=True,  # Ctrl-C is for this process, which then ends Ray in order
            )
            cleanup.enter_context(self._head)
            cleanup.callback(head.end_family, self._head.pid)
            self.close = cleanup.pop_all().close

    @contextlib.contextmanager
    def joining(self) -> Iterator[str]:
        """Sets this process up to join it, waits until it has started, and gives its address."""
        assert self._head.stdout is not None
        with _joining(self._settings):
            if not (address := self._head.stdout.readline().strip()):
                self._log.seek(0)
                raise UnavailableError(f"The embedded Ray did not start: {brief(self._log.read()[-600:])}")
            yield address


def _link_home(folder: Path) -> None:
    """Models look for their data and settings under ~. Ray's own files there are not for this Ray."""
    home = Path.home()
    for name in os.listdir(home) if os.access(home, os.R_OK) else ():
        if not name.startswith((".ray", "ray_", "session_")):
            (folder / name).symlink_to(home / name)


def import_ray() -> None:
    """On a thread that no Ctrl-C reaches: a Ray that is half imported prints a traceback at exit."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(importlib.import_module, "ray").result()


@contextlib.contextmanager
def _joining(settings: Mapping[str, str]) -> Iterator[None]:
    """Ray reads its settings once, perhaps before dinfer was called, so they are also set in place."""
    saved = {name: os.environ.get(name) for name in settings}
    import_ray()
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    was_clustered = ray_constants.ENABLE_RAY_CLUSTER
    os.environ.update(settings)
    ray_constants.ENABLE_RAY_CLUSTER = False
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        ray_constants.ENABLE_RAY_CLUSTER = was_clustered
        AuthenticationTokenLoader.instance().reset_cache()
