"""The hash by which an operator knows a version's files."""

import hashlib
from collections.abc import Callable, Collection
from concurrent.futures import Future

from dinfer.compiler.planner.saved import model_sha256
from dinfer.ir.graph import Graph
from dinfer.serving.coordinator.threads import in_background
from dinfer.serving.repository.own_config import OWN_CONFIG
from dinfer.serving.repository.triton_config import TRITON_CONFIG

_CONFIGS = OWN_CONFIG, TRITON_CONFIG


def hashing(graphs: Collection[Graph]) -> Callable[[], str]:
    """Hashes a model's files while it is planned and loaded. One that was built in code has none."""
    if next(iter(graphs)).file is None:
        return str
    digest: Future[str] = Future()

    def work() -> None:
        try:
            digest.set_result(model_sha256(graphs))
        except Exception as error:
            digest.set_exception(error)

    in_background("hash", work)
    return digest.result


def program_sha256(graph: Graph) -> str:
    """As for a model with external data. An ensemble has no files."""
    digests = sorted(each.digest for name, each in graph.constants.items() if name not in _CONFIGS)
    return hashlib.sha256("".join(digests).encode()).hexdigest() if len(digests) > 1 else "".join(digests)
