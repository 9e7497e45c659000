"""A coordinator as a Ray actor, which outlives the command that made it. Ray restarts it if it dies."""

import contextlib
import logging
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dinfer.compiler.planner.explain import explain
from dinfer.errors import Error, NotFoundError, UsageError, as_error
from dinfer.serving.coordinator.models.sources import stem_of
from dinfer.serving.coordinator.ray.session import EMBEDDED, ray_address, ray_session
from dinfer.serving.coordinator.server import Server
from dinfer.serving.coordinator.threads import in_background
from dinfer.serving.gateway.outbox import Outbox
from dinfer.serving.serve import serve

logger = logging.getLogger(__name__)

_HANDED_DOWN = ("DINFER_", "OTEL_", "HF_", "XDG_")
_POLL_SECONDS, _RETRY_SECONDS = 0.2, 15.0


class Summary(NamedTuple):
    """What there is to say of a server that has started."""

    address: str
    http_address: str | None
    metrics_address: str | None
    gateways: Sequence[str]
    deployment: str | None
    plans: Mapping[str, Any]
    """By model, as `explain` gives them. It is None for one with no graph, and if there are many."""

    @classmethod
    def of(cls, server: Server, most_plans: int) -> "Summary":
        plans = server.plans
        explained = {
            name: explain(plan) if len(plans) <= most_plans and plan.graph.outputs else None
            for name, plan in plans.items()
        }
        addresses = server.address, server.http_address, server.metrics_address
        return cls(*addresses, server.gateways, server.deployment, explained)


def serve_detached(model: str, arguments: Mapping[str, Any], most_plans: int) -> Summary:
    """`arguments` are those of `serve`. The coordinator stays on this node, which has the files."""
    if ray_address(arguments["ray"]) == EMBEDDED:
        raise UsageError("An embedded Ray ends with its command, so --detach needs --ray ADDRESS.")
    with ray_session(arguments["ray"]):
        from dinfer.serving.coordinator.ray import actors, directory, namespace
        from dinfer.serving.coordinator.ray.gateways import log_again
        from dinfer.serving.coordinator.ray.node_probe import GATEWAY, NodeProbe
        from dinfer.serving.coordinator.ray.removal import remove

        name = directory.deployment_name(arguments["deployment"], arguments["name"] or stem_of(model))
        if directory.has_coordinator(name):
            raise directory.already_running(name)
        adopting = name in directory.deployments()
        place, node = namespace.Namespace(NodeProbe(embedded=False), name), actors.own_node()
        if problem := place.nodes.cluster([GATEWAY], only=node).barred.get(GATEWAY.name, {}).get(node):
            raise Error(f"Ray cannot run a coordinator on this node: {problem}")
        variables = {key: value for key, value in os.environ.items() if key.startswith(_HANDED_DOWN)}
        start = model, {**arguments, "ray": None, "deployment": name}, os.getcwd(), variables, most_plans
        try:
            actor = place.launch(actors.COORDINATOR, GATEWAY, None, node, start)
        except ValueError:  # another command has just taken the name
            raise directory.already_running(name) from None
        try:
            outcome = None
            while outcome is None:
                records, outcome = actors.result(actors.submit(actor, "progress"), "the coordinator")
                for record in records:
                    log_again(record)
        except BaseException:  # Ctrl-C, or it has crashed
            if adopting:
                actors.kill(actor)
                logger.warning("%s", directory.left_running(name))
            else:
                with contextlib.suppress(NotFoundError):
                    remove(name)
            raise
        if isinstance(outcome, Error):  # it has cleaned up
            actors.kill(actor)
            raise outcome
        assert isinstance(outcome, Summary)
        return outcome


class Coordinator:
    def __init__(
        self,
        model: str,
        arguments: Mapping[str, Any],
        folder: str,
        variables: Mapping[str, str],
        most_plans: int,
    ) -> None:
        import ray

        os.environ.update(variables)
        with warnings.catch_warnings(action="ignore"):  # it calls what Ray itself has deprecated
            self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._outbox = Outbox()
        self._server: Server | None = None
        self._outcome: Summary | Error | None = None
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", force=True)
        logging.getLogger("dinfer").setLevel(logging.INFO)
        if not self._restarted:  # the command is waiting, and would show each line twice
            logging.getLogger("dinfer").addHandler(self._outbox)
            logging.getLogger("dinfer").propagate = False
        in_background("start", lambda: self._start(model, arguments, folder, most_plans))

    def progress(self) -> tuple[list[Any], Summary | Error | None]:
        if self._restarted:
            raise Error("The coordinator crashed as it started; Ray's log of that actor may say why.")
        outcome = self._outcome
        return self._outbox.take(0 if outcome else _POLL_SECONDS), outcome

    def _start(self, model: str, arguments: Mapping[str, Any], folder: str, most_plans: int) -> None:
        """After a restart it goes on trying, and what it would adopt serves meanwhile."""
        while self._server is None:
            try:
                os.chdir(folder)
                self._server = serve(model, **arguments)
                self._outcome = Summary.of(self._server, most_plans)
            except Exception as error:
                self._outcome = as_error(error)
                if not self._restarted:
                    return
                logger.warning("Cannot take the deployment up again yet: %s", self._outcome)
                time.sleep(_RETRY_SECONDS)
        logging.getLogger("dinfer").removeHandler(self._outbox)
        logging.getLogger("dinfer").propagate = True
