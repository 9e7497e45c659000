"""Sees each job through to an answer, whatever happens to the workers meanwhile."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from dinfer.errors import Error, ModelError, TransientError, UnavailableError, from_code
from dinfer.gateway.quarantine import Quarantine
from dinfer.gateway.table import Routes, RoutingTable
from dinfer.graph import Array
from dinfer.runtime.caller import Outcome
from dinfer.runtime.driver import Driver, Job
from dinfer.runtime.messages import Links
from dinfer.runtime.retry import MAX_ATTEMPTS, RetryBudget, backoff_seconds
from dinfer.runtime.router import Replicas
from dinfer.runtime.wiring import Wiring
from dinfer.wire.loop import Tasks

# How long a request with no deadline waits for lost workers to be replaced.
PATIENCE_SECONDS = 60.0


class Dispatcher:
    """It lives on the gateway's event loop, as does all that its driver does."""

    def __init__(self, driver: Driver, links: Links) -> None:
        self.table = RoutingTable()
        self.links = links
        self.retries = 0
        self._driver = driver
        self._quarantine = Quarantine(lambda job: self._probes.spawn(self._probe(job)))
        self._probes = Tasks()
        self._budget = RetryBudget()
        self._under_way: dict[asyncio.Future[Outcome], Job] = {}
        self._routes_changed = asyncio.Event()
        driver.on_host_lost = self._quarantine.worker_lost

    def update(self, table: RoutingTable) -> None:
        self.table = table
        self._driver.router.locate(table.machines, may_have_rivals=table.is_for_a_cluster)
        self._quarantine.keep_only(table.plans)
        self.routes_changed()

    def routes_changed(self) -> None:
        self._routes_changed.set()
        self._routes_changed = asyncio.Event()

    def problem_with(self, model: Wiring) -> str:
        """Why the model is taking no requests, if it is not."""
        return self.table.routes(model).problem or self._quarantine.reason_for(model)

    def is_ready(self, model: Wiring) -> bool:
        routable = self._driver.router.can_route(self.table.routes(model).replicas)
        return routable and not self.problem_with(model)

    def workers_in_use(self, plan_id: str) -> set[str]:
        attempts = (job.last for job in self._under_way.values() if job.model.plan_id == plan_id)
        return {worker for attempt in attempts if attempt for worker in attempt.route}

    def check(self, job: Job) -> None:
        """Raises if the job is quarantined."""
        self._quarantine.check(job)

    async def run(self, job: Job) -> Mapping[str, Array]:
        outcome = await self.attempt(job)
        if isinstance(outcome, UnavailableError):
            outcome = await self._try_again(job, outcome)
        if isinstance(outcome, Error):
            raise from_code(outcome.code, str(outcome))  # the original would tie this frame in a cycle
        return outcome

    async def attempt(self, job: Job, replicas: Replicas | None = None) -> Outcome:
        """On any of the model's replicas, or on those given."""
        routes = self.table.routes(job.model)
        if routes.problem:
            raise ModelError(routes.problem)
        self._quarantine.check(job)
        answer: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def finish(outcome: Outcome) -> None:
            if not answer.done():
                answer.set_result(outcome)

        self._under_way[answer] = job
        try:
            self._driver.submit(job, replicas or routes.replicas, finish, watched=self._quarantine.watching)
            outcome = await answer
        except UnavailableError as error:
            return UnavailableError(str(error))
        except asyncio.CancelledError:  # the client gave up, or its deadline passed
            self._driver.cancel(job)
            raise
        finally:
            del self._under_way[answer]
        if not isinstance(outcome, Error):
            self._budget.succeeded()
            self._quarantine.succeeded(job, sum(array.nbytes for array in job.inputs.values()))
        return outcome

    async def await_routes(self, job: Job, give_up: float | None = None) -> Routes:
        """Waits until every stage has a worker, or there is no use in waiting."""
        give_up = give_up or job.deadline or time.monotonic() + PATIENCE_SECONDS
        while True:
            routes = self.table.routes(job.model)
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

    async def _probe(self, job: Job) -> None:
        with contextlib.suppress(Error):
            await self.run(job)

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
            await self.await_routes(job, give_up)
            self.retries += 1
            outcome = await self.attempt(job)
        return outcome
