"""Whether OpenTelemetry's standard variables ask for traces. This much needs no extra."""

import os
from collections.abc import Mapping
from importlib.util import find_spec

from dinfer.errors import UsageError

PREFIX = "OTEL_"

_MODULES = ("opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.grpc")


def trace_variables() -> Mapping[str, str]:
    """Empty if traces are off. A gateway is handed them, since it has the environment of its Ray."""
    variables = {key: value for key, value in os.environ.items() if key.startswith(PREFIX) and value.strip()}
    exporters = [name.strip() for name in variables.get("OTEL_TRACES_EXPORTER", "otlp").lower().split(",")]
    disabled = variables.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not _exporter_setting(variables, "ENDPOINT") or "otlp" not in exporters or disabled:
        return {}
    way_out = "or turn traces off with OTEL_TRACES_EXPORTER=none"
    if (protocol := _exporter_setting(variables, "PROTOCOL") or "grpc") != "grpc":
        raise UsageError(
            f"Traces are sent only by OTLP over gRPC, not by {protocol[:40]!r}. "
            f"Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc with a collector's port 4317, {way_out}."
        )
    if not all(map(_is_installed, _MODULES)):
        raise UsageError(
            f"The OTEL_ variables name a collector, but its exporter is not installed. "
            f"Run `pip install 'dinfer[otel]'`, {way_out}."
        )
    return variables


def _exporter_setting(variables: Mapping[str, str], name: str) -> str:
    own, shared = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return variables.get(own, variables.get(shared, "")).strip()


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # a package above it is missing
        return False
