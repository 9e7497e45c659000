"""Which requests OpenTelemetry's standard variables ask to have traced. This much needs no extra."""

import contextlib
import logging
import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

from dinfer.errors import UsageError

logger = logging.getLogger(__name__)

PREFIX = "OTEL_"

_MODULES = ("opentelemetry.sdk.trace", "opentelemetry.exporter.otlp.proto.grpc")


class Sampling(NamedTuple):
    """The share of requests that are traced, by what their header `traceparent` says."""

    without_parent: float
    parent_sampled: float
    parent_not_sampled: float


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


def sampling_of(variables: Mapping[str, str]) -> Sampling:
    """The core samples in the SDK's place. As there, a value that is not valid gives way to the default."""
    name = variables.get("OTEL_TRACES_SAMPLER", "parentbased_always_on").strip().lower()
    root = name.removeprefix("parentbased_")
    if root == "traceidratio":
        share = _ratio(variables.get("OTEL_TRACES_SAMPLER_ARG", "1"))
    elif root in ("always_on", "always_off"):
        share = float(root == "always_on")
    else:
        logger.warning("OTEL_TRACES_SAMPLER names no known sampler, %r, so the default is used.", name[:40])
        return sampling_of({})
    return Sampling(share, share, share) if root == name else Sampling(share, 1.0, 0.0)


def _ratio(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    logger.warning("OTEL_TRACES_SAMPLER_ARG must be from 0 to 1, not %r, so 1 is used.", text[:40])
    return 1.0


def _exporter_setting(variables: Mapping[str, str], name: str) -> str:
    own, shared = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return variables.get(own, variables.get(shared, "")).strip()


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # a package above it is missing
        return False
