"""The variables that keep a Ray on this machine, as dinfer's embedded one is kept."""

import contextlib
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def local_ray_variables() -> Iterator[dict[str, str]]:
    # Ray's sockets lie deep in its folder, and a socket's path may have 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # With this file in its home, Ray asks no cloud's metadata address.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, Ray then listens only on loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
