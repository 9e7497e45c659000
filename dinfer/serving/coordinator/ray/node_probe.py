"""Finds out which of a cluster's nodes can run what, and what each must be sent for that."""

import math
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from dinfer import timers
from dinfer.backend.registry import BackendChoice
from dinfer.backoff import Backoff
from dinfer.errors import Error, brief
from dinfer.runtime.wire.address import split_address
from dinfer.serving.coordinator.control.observed import Verdict
from dinfer.serving.coordinator.placement.resources import Cluster, Traits
from dinfer.serving.coordinator.ray import actors, portable, shipping
from dinfer.serving.coordinator.ray.shipping import RuntimeEnv
from dinfer.serving.coordinator.threads import in_background

GATEWAY = BackendChoice("gateway", "")
"""It stands for a gateway, which needs a node as a backend does."""

_CONNECT_SECONDS, _SILENT_SECONDS, _PROBES_UNANSWERED = 1.0, 2.0, 3
_POLL_SECONDS = 0.2
_WITNESSES = 4  # the other nodes that are tried, to tell who is cut off


@dataclass(frozen=True)
class _Finding:
    traits: Traits | None = None
    environment: RuntimeEnv = field(default_factory=dict)
    refusal: str = ""


@dataclass
class _Case:
    """Of one node and choice. A refusal stands while the node is asked again, so that nothing waits."""

    finding: Future[_Finding] = field(default_factory=Future)
    retry: Backoff = field(
        default_factory=lambda: Backoff(timers.NODE_REFUSAL.seconds, 16 * timers.NODE_REFUSAL.seconds)
    )


class NodeProbe:
    """It is safe from any thread. Nodes are examined side by side, when they are first of interest."""

    def __init__(self, embedded: bool, gateway_extra: str = "") -> None:
        self._embedded, self._gateway_extra = embedded, gateway_extra
        self._lock, self._id = threading.Lock(), secrets.token_hex(4)
        self._cases: dict[tuple[str, str], _Case] = {}
        self._inventories: dict[str, tuple[str, Mapping[str, str]]] = {}
        self._suspects: set[str] = set()
        self.abandoned = threading.Event()
        """Once it is set, nothing waits for an examination."""

    def is_needless(self) -> bool:
        """Whether there is one node, which has this dinfer."""
        if self._embedded:
            return True
        node, *others = actors.cluster().nodes
        return not others and self._environments(node, "") == [{}]

    def cluster(self, choices: Sequence[BackendChoice] = (), patient: bool = True, only: str = "") -> Cluster:
        """The nodes that answer and stay, or `only` one. Unless `patient`, one being examined is barred."""
        cluster = actors.cluster()
        for suspect in list(self._suspects):
            if suspect not in cluster.nodes or _answers(cluster.nodes[suspect].address):
                self._suspects.discard(suspect)
        nodes = {
            key: node
            for key, node in cluster.nodes.items()
            if key not in self._suspects and not node.is_draining and only in ("", key)
        }
        if not choices or self.is_needless():
            return replace(cluster, nodes=nodes)
        found = {choice.name: {node: self._finding(node, choice) for node in nodes} for choice in choices}
        pending = {finding for by_node in found.values() for finding in by_node.values()}
        while patient and pending and not self.abandoned.is_set():
            pending = wait(pending, _POLL_SECONDS).not_done
        barred = {
            name: {node: why for node, finding in by_node.items() if (why := _refusal(finding))}
            for name, by_node in found.items()
        }
        return replace(cluster, nodes=nodes, barred=barred)

    def reach(self, address: str, node: str) -> Verdict:
        """Whether a port takes a connection. Ray needs half a minute to give up a node that is cut off."""
        if (verdict := _connect(address)) is Verdict.SILENT:
            cluster = actors.cluster()  # which raises while the head is out of reach
            others = [each.address for key, each in cluster.nodes.items() if key not in (node, cluster.own)]
            is_in_touch = node == cluster.own or any(
                map(_answers, random.sample(others, min(len(others), _WITNESSES)))
            )
            verdict = _connect(address) if node in cluster.nodes else Verdict.DEAD  # all may be back by now
            if verdict is Verdict.SILENT and not is_in_touch:
                verdict = Verdict.ISOLATED
        if verdict is not Verdict.ALIVE:
            self._suspects.add(node)
        return verdict

    def watch(self, key: str) -> Callable[[], None]:
        """To be called often during one wait on a node. It raises once that has stopped answering."""
        due = time.monotonic() + _SILENT_SECONDS

        def check() -> None:
            nonlocal due
            if key and time.monotonic() > due and key != actors.own_node():
                node = actors.cluster().nodes.get(key)
                if node is None or not any(_answers(node.address) for _ in range(_PROBES_UNANSWERED)):
                    self._suspects.add(key)
                    raise actors.ActorLost("Its node does not answer.")
                due = time.monotonic() + _SILENT_SECONDS

        return check

    def traits(self, choice: BackendChoice) -> Traits | None:
        """None if no node can run it."""
        fit = self._fit(choice, self.cluster([choice]).nodes)
        return next((finding.traits for finding in fit.values()), None)

    def options(self, choice: BackendChoice, node: str, pinned: bool) -> dict[str, Any]:
        """For an actor meant for `node`, if that is given. Unless `pinned`, one like it may stand in."""
        if self.is_needless():
            return {}
        known = {node} if pinned else set(actors.cluster().nodes)
        fit = self._fit(choice, known - self._suspects)
        usual = [finding.environment for finding in fit.values()]
        if node in fit:
            environment = fit[node].environment
        elif usual:
            environment = max(usual, key=usual.count)
        else:  # the node is yet to come
            environment = self._environments(actors.own_node(), choice.kind)[0]
        shipping.upload(environment)
        unlike = [key for key in sorted(known) if key not in fit or fit[key].environment != environment]
        return {"runtime_env": dict(environment), **actors.avoiding(unlike)}

    def _fit(self, choice: BackendChoice, nodes: Collection[str]) -> dict[str, _Finding]:
        findings = {node: self._finding(node, choice) for node in nodes}
        return {node: finding.result() for node, finding in findings.items() if not _refusal(finding)}

    def _finding(self, node: str, choice: BackendChoice) -> Future[_Finding]:
        def examine() -> None:
            try:
                found = self._examine(
                    node, choice, f"{self._id}-{case.retry.failures}"
                )  # the choices share a failure
            except Exception as error:
                found = _Finding(refusal=brief(error, 400))
            with self._lock:
                if case.finding.done():
                    case.finding = Future()
                if found.refusal:
                    case.retry.fail(time.monotonic())
                case.finding.set_result(found)

        with self._lock:
            case = self._cases.setdefault((node, repr(choice)), _Case())
            if time.monotonic() >= case.retry.due:
                case.retry.due = math.inf
                in_background("node-probe", examine)
            return case.finding

    def _examine(self, node: str, choice: BackendChoice, attempt: str) -> _Finding:
        plain = None if choice is GATEWAY else (choice.name, choice.kind, dict(choice.options))
        reasons = []
        for environment in self._environments(node, choice.kind or self._gateway_extra):
            shipping.upload(environment)
            try:
                tried = shipping.for_an_attempt(environment, attempt)
                found = actors.run_on(node, portable.examine, plain, tried, shipping.INSTALL_SECONDS)
            except Error as error:
                found = str(error).removeprefix("Could not start a process there: ")
            if not isinstance(found, str):
                return _Finding(Traits(*found), environment)
            reasons.append(brief(found, 400).rstrip("."))
        self._inventories.pop(node, None)  # since libraries may be installed there by hand
        return _Finding(refusal="; ".join(dict.fromkeys(reversed(reasons))) + ".")

    def _environments(self, node: str, extra: str) -> list[RuntimeEnv]:
        if (inventory := self._inventories.get(node)) is None:
            inventory = actors.run_on(node, portable.inventory, shipping.distributions())
            self._inventories[node] = inventory
        digest, versions = inventory
        return shipping.environments_for(digest, versions, extra, actors.own_environment())


def _connect(address: str) -> Verdict:
    try:
        socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
    except OSError as error:
        return Verdict.DEAD if isinstance(error, ConnectionRefusedError) else Verdict.SILENT
    return Verdict.ALIVE


def _answers(address: str) -> bool:
    return _connect(address) is Verdict.ALIVE


def _refusal(finding: Future[_Finding]) -> str:
    return finding.result().refusal if finding.done() else "It is still being examined."
