"""The status page. It is one fixed document, whose script asks for the figures and shows them as text."""

import asyncio
import base64
import hashlib
import json
import time
from collections.abc import Iterator
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from dinfer._core import LATENCY_BOUNDS_NS
from dinfer.client.status import status_dict
from dinfer.runtime.signature import Signature
from dinfer.runtime.wire.datatypes import DATATYPES
from dinfer.serving.gateway.control import ControlService
from dinfer.serving.gateway.http import JSON, Request, Response, Route
from dinfer.serving.gateway.monitoring.readings import ModelReading, Reading

_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_TENSORS_SHOWN = 16


def page_routes(control: ControlService) -> Iterator[Route]:
    html, style, script = (
        files(__name__).joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    html = html.replace("{version}", version("dinfer"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; connect-src 'self'; "
        f"img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        f"require-trusted-types-for 'script'"
    )

    async def page(_request: Request) -> Response:
        headers = {**_HEADERS, "Content-Security-Policy": policy}
        return Response(html.encode(), "text/html; charset=utf-8", headers=headers)

    async def figures(_request: Request) -> Response:
        text = await asyncio.to_thread(_figures, await control.reading(), time.monotonic())
        return Response(text.encode(), JSON, headers=_HEADERS)

    yield Route("GET", "/", "Status", page)
    yield Route("GET", "/status.json", "Status", figures)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _figures(reading: Reading, now: float) -> str:
    """What `dinfer status --json` prints, and more. Only the page may count on it."""
    status = status_dict(reading.status)
    for described, model in zip(status["models"], reading.models, strict=False):  # the absent come last
        described |= _details(model)
    for described, worker in zip(status["workers"], reading.status.workers, strict=True):
        described["compute_ns"] = sum(partition.compute_ns for partition in worker.info.partitions)
        del described["counters"]  # a backend's may be NaN, which JSON lacks
    extras = {
        "now": now,
        "time": time.time(),
        "latency_bounds_ns": LATENCY_BOUNDS_NS,
        "unserved": sum(reading.unserved.values()),
    }
    return json.dumps(status | extras)


def _details(model: ModelReading) -> dict[str, Any]:
    totals = model.statistics
    return {
        "plan": model.offer.outline,
        **_tensors(model.signature),
        **{key: getattr(totals, key) for key in ("rows", "success_ns", "queue_ns", "latencies")},
        "runs": totals.run_count,
    }


def _tensors(signature: Signature) -> dict[str, Any]:
    return {
        side: [
            {"name": info.name, "datatype": DATATYPES.get(info.dtype), "shape": info.shape}  # type: ignore[arg-type]
            for info in tensors[:_TENSORS_SHOWN]
        ]
        for side, tensors in (("inputs", signature.inputs), ("outputs", signature.outputs))
    }
