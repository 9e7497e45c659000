"""Finds out which of a cluster's nodes can run what, and what each must be sent for that."""

import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from dinfer.backend.registry import BackendChoice
from dinfer.coordinator import actors, portable, shipping
from dinfer.coordinator.resources import Cluster, Node, Traits
from dinfer.coordinator.shipping import RuntimeEnv
from dinfer.errors import Error, brief
from dinfer.wire.address import split_address

GATEWAY = BackendChoice("gateway", "")
"""It stands for a gateway, which needs a node as a backend does."""

_CONNECT_SECONDS, _SILENT_SECONDS, _PROBES_UNANSWERED = 1.0, 2.0, 3
_REFUSAL_KEPT_SECONDS = 60.0  # since a node may be mended


@dataclass(frozen=True)
class _Finding:
    traits: Traits | None = None
    environment: RuntimeEnv = field(default_factory=dict)
    refusal: str = ""
    time: float = field(default_factory=time.monotonic)


class Survey:
    """It is safe from any thread. Nodes are examined side by side, when they are first of interest."""

    def __init__(self, embedded: bool, gateway_extra: str = "") -> None:
        self._embedded, self._gateway_extra = embedded, gateway_extra
        self._lock = threading.Lock()
        self._findings: dict[tuple[str, str], Future[_Finding]] = {}  # by node and choice
        self._inventories: dict[str, tuple[str, Mapping[str, str]]] = {}
        self._suspects: set[str] = set()

    def is_needless(self) -> bool:
        """Whether there is one node, which has this dinfer."""
        if self._embedded:
            return True
        node, *others = actors.cluster().nodes
        return not others and self._environments(node, "") == [{}]

    def cluster(self, choices: Sequence[BackendChoice] = (), patient: bool = True) -> Cluster:
        """The nodes that answer. Unless `patient`, one that is still being examined is barred."""
        cluster = actors.cluster()
        for suspect in list(self._suspects):
            if suspect not in cluster.nodes or _answers(cluster.nodes[suspect]):
                self._suspects.discard(suspect)
        nodes = {key: node for key, node in cluster.nodes.items() if key not in self._suspects}
        if not choices or self.is_needless():
            return replace(cluster, nodes=nodes)
        found = {choice.name: {node: self._finding(node, choice) for node in nodes} for choice in choices}
        if patient:
            wait([finding for by_node in found.values() for finding in by_node.values()])
        barred = {
            name: {node: why for node, finding in by_node.items() if (why := _refusal(finding))}
            for name, by_node in found.items()
        }
        return replace(cluster, nodes=nodes, barred=barred)

    def suspect(self, node: str) -> None:
        """Ray takes half a minute or more to give up a node that is cut off."""
        self._suspects.add(node)

    def watch(self, key: str) -> Callable[[], None]:
        """To be called often during one wait on a node. It raises once that has stopped answering."""
        due = time.monotonic() + _SILENT_SECONDS

        def check() -> None:
            nonlocal due
            if key and time.monotonic() > due and key != actors.own_node():
                node = actors.cluster().nodes.get(key)
                if node is None or not any(_answers(node) for _ in range(_PROBES_UNANSWERED)):
                    self.suspect(key)
                    raise actors.ActorLost("Its node does not answer.")
                due = time.monotonic() + _SILENT_SECONDS

        return check

    def traits(self, choice: BackendChoice) -> Traits | None:
        """None if no node can run it."""
        fit = self._fit(choice, self.cluster([choice]).nodes)
        return next((finding.traits for finding in fit.values()), None)

    def options(self, choice: BackendChoice, node: str) -> dict[str, Any]:
        """For an actor that should be on `node`, if that is given. Only one like it may stand in."""
        if self.is_needless():
            return {}
        known = actors.cluster().nodes
        fit = self._fit(choice, known.keys() - self._suspects)
        usual = [finding.environment for finding in fit.values()]
        if node in fit:
            environment = fit[node].environment
        elif usual:
            environment = max(usual, key=usual.count)
        else:  # the node is yet to come
            environment = self._environments(actors.own_node(), choice.kind)[0]
        shipping.upload(environment)
        unlike = [key for key in known if key not in fit or fit[key].environment != environment]
        return {"runtime_env": dict(environment), **actors.avoiding(unlike)}

    def _fit(self, choice: BackendChoice, nodes: Collection[str]) -> dict[str, _Finding]:
        findings = {node: self._finding(node, choice) for node in nodes}
        return {node: finding.result() for node, finding in findings.items() if not _refusal(finding)}

    def _finding(self, node: str, choice: BackendChoice) -> Future[_Finding]:
        key = node, repr(choice)

        def examine(future: Future[_Finding]) -> None:
            try:
                future.set_result(self._examine(node, choice))
            except Exception as error:
                future.set_result(_Finding(refusal=brief(error, 400)))

        with self._lock:
            known = self._findings.get(key)
            if known is None or _is_outdated(known):
                known = self._findings[key] = Future()
                threading.Thread(target=examine, args=(known,), name="dinfer-survey", daemon=True).start()
            return known

    def _examine(self, node: str, choice: BackendChoice) -> _Finding:
        plain = None if choice is GATEWAY else (choice.name, choice.kind, dict(choice.options))
        reasons = []
        for environment in self._environments(node, choice.kind or self._gateway_extra):
            shipping.upload(environment)
            try:
                found = actors.run_on(node, portable.examine, plain, environment, shipping.INSTALL_SECONDS)
            except Error as error:
                found = str(error)
            if not isinstance(found, str):
                return _Finding(Traits(*found), environment)
            reasons.append(brief(found, 400).rstrip("."))
        return _Finding(refusal="; ".join(reversed(reasons)) + ".")

    def _environments(self, node: str, extra: str) -> list[RuntimeEnv]:
        if node not in self._inventories:
            self._inventories[node] = actors.run_on(node, portable.inventory, shipping.distributions())
        return shipping.environments_for(*self._inventories[node], extra, actors.own_environment())


def _answers(node: Node) -> bool:
    try:
        socket.create_connection(split_address(node.address), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _refusal(finding: Future[_Finding]) -> str:
    return finding.result().refusal if finding.done() else "It is still being examined."


def _is_outdated(finding: Future[_Finding]) -> bool:
    refused = finding.done() and bool(finding.result().refusal)
    return refused and time.monotonic() - finding.result().time > _REFUSAL_KEPT_SECONDS
