"""Sees each request through to an answer, whatever happens to the workers meanwhile."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from dinfer.errors import Error, ModelError, TransientError, UnavailableError, from_code
from dinfer.gateway.admission import Admission
from dinfer.gateway.quarantine import Quarantine
from dinfer.gateway.table import Routes, RoutingTable
from dinfer.graph import Array
from dinfer.runtime.caller import Outcome
from dinfer.runtime.driver import Driver, Job
from dinfer.runtime.retry import MAX_ATTEMPTS, RetryBudget, backoff_seconds
from dinfer.wire.loop import Tasks

# How long a request with no deadline waits for lost workers to be replaced.
PATIENCE_SECONDS = 60.0


class Dispatcher:
    """It lives on the gateway's event loop, as does all that its driver does."""

    def __init__(self, driver: Driver, admission: Admission) -> None:
        self.table = RoutingTable()
        self.admission = admission
        self.retries = 0
        self._driver = driver
        self._quarantine = Quarantine(lambda job: self._probes.spawn(self._probe(job)))
        self._probes = Tasks()
        self._budget = RetryBudget()
        self._routes_changed = asyncio.Event()
        driver.on_host_lost = self._quarantine.worker_lost

    def routes_changed(self) -> None:
        self._routes_changed.set()
        self._routes_changed = asyncio.Event()

    def problem_with(self, routes: Routes) -> str:
        """Why the model is taking no requests, if it is not."""
        return routes.problem or self._quarantine.reason_for(routes.wiring.name)

    def is_ready(self, routes: Routes) -> bool:
        return self._driver.router.can_route(routes.replicas) and not self.problem_with(routes)

    async def run(self, routes: Routes, job: Job) -> Mapping[str, Array]:
        size = sum(array.nbytes for array in job.inputs.values())
        ticket = self.admission.enter(job.model.name, size, sum(map(len, routes.replicas)), job.deadline)
        typical = False
        try:
            outcome = await self._attempt(routes, job)
            typical = not isinstance(outcome, Error)
            if (
                isinstance(outcome, UnavailableError) and not job.sequence
            ):  # a step may have changed its state
                outcome = await self._try_again(job, outcome)
        finally:
            self.admission.leave(ticket, typical)
        if isinstance(outcome, Error):
            raise from_code(
                outcome.code, str(outcome)
            )  # a copy: the original would tie this frame in a cycle
        self._budget.succeeded()
        self._quarantine.succeeded(job, size)
        return outcome

    async def _probe(self, job: Job) -> None:
        with contextlib.suppress(Error):
            await self.run(self.table.find(job.model.name, job.model.version), job)

    async def _attempt(self, routes: Routes, job: Job) -> Outcome:
        if routes.problem:
            raise ModelError(routes.problem)
        self._quarantine.check(job)
        answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def finish(outcome: Outcome) -> None:
            if not answer.done():
                answer.set_result(outcome)

        try:
            self._driver.submit(job, routes.replicas, finish, watched=self._quarantine.watching)
            return await answer
        except UnavailableError as error:
            return UnavailableError(str(error))
        except asyncio.CancelledError:  # the client gave up, or its deadline passed
            self._driver.cancel(job)
            raise

    async def _try_again(self, job: Job, outcome: Outcome) -> Outcome:
        """A backend's transient errors are retried within a budget, and lost workers until the deadline."""
        give_up = job.deadline or time.monotonic() + PATIENCE_SECONDS
        failures = transient = 0
        while isinstance(outcome, UnavailableError) and time.monotonic() < give_up:
            failures += 1
            if isinstance(outcome, TransientError):
                transient += 1
                if transient >= MAX_ATTEMPTS or not self._budget.spend():
                    break
            await asyncio.sleep(backoff_seconds(failures))
            routes = await self._await_routes(job, give_up)
            self.retries += 1
            outcome = await self._attempt(routes, job)
        return outcome

    async def _await_routes(self, job: Job, give_up: float) -> Routes:
        while True:
            routes = self.table.find(job.model.name, job.model.version)
            self._quarantine.check(job)
            if (
                routes.problem
                or self._driver.router.can_route(routes.replicas)
                or time.monotonic() >= give_up
            ):
                return routes
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(give_up - time.monotonic()):
                    await self._routes_changed.wait()
