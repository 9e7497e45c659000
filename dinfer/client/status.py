"""A server's status as plain values, with what is wrong in it."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from dinfer.client.messages import UNLOADED
from dinfer.formatting import counted
from dinfer.runtime.wire.generated.control_pb2 import StatusReply


def status_dict(reply: StatusReply) -> dict[str, Any]:
    return {
        "problems": [{"subject": subject, "text": text} for subject, text in dict.fromkeys(_problems(reply))],
        "models": list(map(_model, reply.models)),
        "removed": [_version(model) | {"removed_at": _moment(model.removed_at)} for model in reply.removed],
        "workers": list(map(_worker, reply.workers)),
        "gateway": _fields(reply.gateway),
        "replacements": reply.replacements,
        "events": [
            {"time": _moment(event.time), "level": "warning" if event.warning else "info", "text": event.text}
            for event in reply.events
        ],
    }


def _problems(reply: StatusReply) -> Iterator[tuple[str, str]]:
    if reply.problem:
        yield "server", reply.problem
    for model in reply.models:
        if (state := _state(model)) not in ("ready", UNLOADED):
            problem = model.problem or "It cannot answer until a lost worker has been replaced."
            text = _failures(model) if state == "failing" else problem
            yield f"{model.name} {model.version}".rstrip(), text
    for worker in reply.workers:
        if not worker.reachable:
            unreplaced = f", and cannot be replaced yet. {worker.problem}" if worker.problem else "."
            yield worker.address, f"This worker does not answer{unreplaced}"
        elif worker.info.usage.full_disk:
            yield worker.info.host, worker.info.usage.full_disk
        for partition in worker.info.partitions:
            if partition.degraded_to:
                key, how = partition.key, f"runs on {partition.degraded_to}, since {partition.reason}"
                yield "Degraded", f"partition {key.index} of {key.model} on {worker.address} {how}"


def _failures(model: StatusReply.Model) -> str:
    recent, last = model.recent, model.last_error
    if recent.answered:
        share = f"{recent.faults:,} of {recent.answered + recent.faults:,} requests"
    else:
        share = f"None was answered, and {counted(recent.faults + recent.mistakes, 'request')}"
    error = f"The last error was {last.status}. {last.text}".rstrip()
    return f"{share} failed in the last {recent.seconds:g} s. {error}"


def _version(model: StatusReply.Model) -> dict[str, Any]:
    last = model.last_error
    return {
        "name": model.name,
        "version": model.version,
        "sha256": model.sha256 or None,
        "loaded_at": _moment(model.loaded_at) if model.loaded_at else None,
        "load_seconds": model.load_seconds if model.loaded_at else None,
        "succeeded": model.succeeded,
        "failed": model.failed,
        "last_error": {"time": _moment(last.time), "status": last.status, "text": last.text}
        if last.status
        else None,
    }


def _model(model: StatusReply.Model) -> dict[str, Any]:
    return _version(model) | {
        "state": _state(model),
        "ready": model.ready,
        "problem": model.problem,
        "error_rate": model.error_rate,
        "notes": list(model.notes),
        "plan_notes": list(model.plan_notes),
        "max_batch": model.max_batch,
        "sequences": model.sequences,
        "stages": [{"backend": stage.backend, "workers": list(stage.workers)} for stage in model.stages],
        "steps": list(map(_step, model.steps)),
        "generation": _fields(model.generation) if model.HasField("generation") else None,
    }


def _state(model: StatusReply.Model) -> str:
    if not model.loaded:
        return UNLOADED if model.problem == UNLOADED else "failed"
    return "not ready" if not model.ready else "failing" if model.failing else "ready"


def _step(step: StatusReply.Step) -> dict[str, Any]:
    return {
        "model": step.model,
        "version": step.version,
        "inputs": list(step.inputs),
        "outputs": list(step.outputs),
        "runs": step.runs,
        "mean_ms": 1000 * step.mean_seconds if step.runs else None,
    }


def _worker(worker: StatusReply.Worker) -> dict[str, Any]:
    info = worker.info
    return {
        "id": info.id,
        "backend": info.backend,
        "host": info.host,
        "pid": info.pid,
        "address": worker.address,
        "reachable": worker.reachable,
        "cpu_percent": 100 * info.usage.cores if worker.reachable else None,
        "memory_bytes": info.usage.memory_bytes if worker.reachable else None,
        "partitions": [
            {
                "model": partition.key.model,
                "version": partition.key.version,
                "index": partition.key.index,
                "degraded": {"backend": partition.degraded_to, "reason": partition.reason}
                if partition.degraded_to
                else None,
            }
            for partition in info.partitions
        ],
        "counters": {f"{counter.category}.{counter.name}": list(counter.values) for counter in info.counters},
        "queued": info.queued,
        "sequences": info.live_sequences,
        "weight_bytes_received": info.weight_bytes_received,
        "weight_bytes_fetched": info.weight_bytes_fetched,
        "live_handles": info.live_handles,
        "handles_sent": {
            way: info.handles_sent[way] for way in ("inline", "shared_memory", "stream", "kept", "passed_on")
        },
    }


def _fields(message: StatusReply.Gateway | StatusReply.Generation) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
