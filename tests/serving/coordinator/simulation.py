"""A made-up cluster with a clock of its own, under the real `reconcile`. It checks each call."""

import heapq
import itertools
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from dinfer.backend.registry import BackendChoice
from dinfer.errors import BackendError, UnavailableError
from dinfer.serving.coordinator.control import calls
from dinfer.serving.coordinator.control.desired import Desired, PlanSpec, StageSpec
from dinfer.serving.coordinator.control.link_rules import PARTNERS
from dinfer.serving.coordinator.control.observed import Health, Observed, Phase, Process, Verdict, Worker
from dinfer.serving.coordinator.control.reconcile import reconcile
from dinfer.serving.coordinator.control.routes import routing_table
from dinfer.serving.coordinator.placement.assignment import PlacementRequest, Usage
from dinfer.serving.coordinator.placement.resources import Cluster, Node, WorkerSpec
from dinfer.serving.coordinator.recovery import adoption
from dinfer.serving.gateway.catalogue import Catalogue, Offer, Policy
from dinfer.serving.gateway.settings import Addresses
from dinfer.serving.gateway.table import Report, RoutingTable, Traffic

MOCK = WorkerSpec(BackendChoice("mock", "mock"))
TICK = 0.2
REQUEST_SECONDS = 1.5
NEVER = object()


@dataclass(eq=False)
class Program:
    """The process of a worker or a gateway."""

    id: str
    node: str
    is_gateway: bool
    is_frozen: bool = False
    is_dead: bool = False
    has_started: bool = False
    ends_at: float = math.inf
    """It is finite once the program has been told to stop."""
    plans: set = field(default_factory=set)
    links: set = field(default_factory=set)
    table: RoutingTable = field(default_factory=RoutingTable)
    catalogue: Catalogue | None = None
    in_use: dict = field(default_factory=dict)
    """When a gateway's last request ends, by plan and worker, for those that it no longer sends any to."""

    def offered(self):
        return [offer.plan_id for offer in self.catalogue.offers] if self.catalogue else []

    def sending_to(self):
        return {(key, w) for key in self.offered() for stage in self.table.plans[key].replicas for w in stage}


class Simulation:
    def __init__(self, seed, nodes=3, gateways=1):
        self.random, self.now = random.Random(seed), 0.0
        self.nodes = [f"node{number}" for number in range(nodes)]
        self.cut_off, self.draining = set(), set()
        self.worker, self.gpus = MOCK, 0
        self.programs = {}
        self.mishaps = 0.0
        """How often a start or a load is slow, or a call fails though its process is well."""
        self.poisoned = set()
        self.load_seconds, self.can_link = 0.1, True
        self.pass_seconds, self.history = [], []
        self.gateways, self._ids = gateways, itertools.count()
        self._start_coordinator(Desired(), Observed(), {})

    # What happens to the cluster

    def answers(self, program):
        return not (program.is_dead or program.is_frozen or program.node in self.cut_off)

    def serving(self, is_gateway):
        found = (each for each in self.programs.values() if each.is_gateway == is_gateway)
        return [each for each in found if each.has_started and self.answers(each)]

    def kill(self, program):
        program.is_dead = True
        self.programs.pop(program.id, None)

    def give_notice(self, program):
        program.ends_at = min(program.ends_at, self.now + (25 if program.is_gateway else 85))

    def drain(self, node):
        self.draining.add(node)
        for program in self.programs.values():
            if program.node == node:
                self.give_notice(program)

    def restart_coordinator(self):
        """Those that do not answer the new one are ended."""
        observed, numbers = Observed(), {}
        for program in list(self.programs.values()):
            if not (program.has_started and self.answers(program)):
                self.kill(program)
                continue
            numbers[number := observed.next_number()] = program
            if program.is_gateway:
                adoption.add_gateway(observed, self._process(number, program))
            else:
                adoption.add_worker(observed, MOCK, self._process(number, program))
        newest = max(self.serving(True), key=lambda each: each.table.version, default=Program("", "", True))
        observed.catalogue = newest.catalogue
        self._start_coordinator(adoption.adopt_routes(observed, newest.table), observed, numbers)

    # What the model manager does

    def plan(self, name, stages=1, replicas=1, memory=0):
        """With `memory`, a worker has room for only one version."""
        key = f"{name}-{next(self._ids)}"
        specs = [
            StageSpec(
                PlacementRequest(self.worker, Usage(name, index, memory, memory or None), replicas, replicas),
                neighbours=frozenset({index - 1, index + 1} & set(range(stages))),
                weight_bytes=1 << 30,
            )
            for index in range(stages)
        ]
        return PlanSpec(key, specs, SimpleNamespace(name=name), [["partition"]] * stages, fingerprint=key)

    def want(self, spec):
        self.desired.plans[spec.id], self.desired.is_planning = spec, True

    def phase(self, spec):
        plan = self.observed.plans.get(spec.id)
        return plan.phase if plan and plan.spec is self.desired.plans.get(spec.id) else None

    def offer(self, specs):
        self.desired.plans = {spec.id: self.desired.plans[spec.id] for spec in specs}
        self.desired.catalogue = Catalogue([Offer(spec.id, Policy()) for spec in specs])
        self.desired.gateways, self.desired.is_planning = self.gateways, False

    def serve(self, *specs):
        for spec in specs:
            self.want(spec)
        self.run_until(lambda: all(self.phase(spec) is Phase.READY for spec in specs))
        self.offer(specs)
        self.settle()

    def scale(self, key, index, count):
        spec = self.desired.plans[key]
        self.desired.plans[key] = spec.with_request(
            index, replace(spec.stages[index].request, least=count, most=count)
        )

    # The loop

    def run(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end)

    def run_until(self, is_done, most_seconds=3000):
        end = self.now + most_seconds
        while not is_done():
            assert self.now < end, "it does not converge"
            self.now += TICK
            self._end_calls()
            for _ in range(10_000):
                start = time.process_time()
                actions = reconcile(self.desired, self.observed, self.now)
                self.pass_seconds.append(time.process_time() - start)
                if not actions:
                    break
                for action in actions:
                    self._begin(action)
            else:
                raise AssertionError(f"it never comes to rest: {actions}")

    def settle(self):
        """Until nothing has changed for a while. Then the world must be as it is meant to be."""
        quiet = [None, 0.0]

        def is_quiet():
            routine = (calls.Watch, calls.Poll, calls.ProbeNodes)
            state = len(self.history), self.observed.version
            is_busy = any(not isinstance(call, routine) for call in self._under_way)
            has_idle = any(
                not w.replicas or any(r.problem for r in w.replicas.values()) for w in self.observed.workers
            )
            is_ending = any(each.ends_at < math.inf for each in self.programs.values())
            if state != quiet[0] or is_busy or has_idle or is_ending:
                quiet[:] = state, self.now
            return self.now - quiet[1] > 10

        for worker in self.observed.workers:  # or it would take five minutes
            worker.keep_until = min(worker.keep_until, self.now)
        self.run_until(is_quiet)
        self.check()

    def check(self):
        table, gateways = routing_table(self.observed), self.serving(True)
        assert len(gateways) == len({each.node for each in gateways}) == self.gateways
        assert table.plans.keys() == self.desired.plans.keys()
        for gateway in gateways:
            assert _without_specs(gateway.table) == _without_specs(table)
            assert gateway.catalogue == self.desired.catalogue
        held = {}
        for key, spec in self.desired.plans.items():
            stages = table.plans[key].replicas
            for stage, workers in zip(spec.stages, stages, strict=True):
                assert stage.request.least <= len(workers) <= stage.request.most
                for worker in workers:
                    held.setdefault(worker, set()).add(key)
                    links = self.programs[worker].links
                    for other in (stages[index] for index in stage.neighbours):
                        assert len(links.intersection(other)) >= min(PARTNERS, len(other))
                    for linked in table.plans[key].partners.get(worker, {}).values():
                        assert links.issuperset(linked)
        workers = {key: each.plans for key, each in self.programs.items() if not each.is_gateway}
        assert workers == held, "a worker or a partition has leaked"
        assert all(map(self.answers, self.programs.values()))

    def _start_coordinator(self, desired, observed, numbers):
        self.desired, self.observed, self._numbers = desired, observed, numbers
        desired.gateways, desired.is_balanced = max(self.gateways, len(observed.gateways)), True
        self._due, self._under_way, self._watches = [], {}, {}

    def _begin(self, action):
        action.begin(self.observed, self.now)
        if not isinstance(action, calls.Poll | calls.ProbeNodes):
            self.history.append(action)
        if isinstance(action, calls.Stop):
            for call in [call for call in self._under_way if call.number == action.unwanted.number]:
                self._later(call, 0, lambda: UnavailableError("It was cancelled."))
        if isinstance(action, calls.Call):
            self._under_way[action] = None
            if action.seconds < math.inf:
                self._later(action, action.seconds, lambda: UnavailableError("There was no answer."))
            getattr(self, f"_{type(action).__name__.lower()}")(action, self._numbers.get(action.number))

    def _later(self, call, seconds, outcome):
        heapq.heappush(self._due, (self.now + seconds, next(self._ids), call, outcome))

    def _end_calls(self):
        for program in [each for each in self.programs.values() if self.now > each.ends_at]:
            self.kill(program)
        for call, program in list(self._watches.items()):
            if not self.answers(program):
                del self._watches[call]
                self._later(call, 0 if program.is_dead else 3.5, lambda: None)
            elif program.ends_at < math.inf and not call.member.is_leaving:
                del self._watches[call]
                self._later(call, 0, lambda: "it was told to")
        while self._due and self._due[0][0] <= self.now:
            _, _, call, outcome = heapq.heappop(self._due)
            if call in self._under_way and (found := outcome()) is not NEVER:
                del self._under_way[call]
                call.end(self.observed, found, self.now)

    def _ask(self, call, program, seconds, work):
        """One that is frozen or cut off never answers."""

        def outcome():
            if program.is_dead:
                return UnavailableError("It has died.")
            return work() if self.answers(program) else NEVER

        self._later(call, seconds, outcome)

    def _process(self, number, program):
        ports = Addresses(program.id, None, None) if program.is_gateway else None
        return Process(number, program.id, program.node, program.id, frozenset(program.plans), ports)

    # The calls

    def _probenodes(self, call, _):
        def cluster():
            held = Counter(each.node for each in self.programs.values() if not each.is_gateway)
            nodes = {
                key: Node({"CPU": 8, "GPU": self.gpus}, {"CPU": 8, "GPU": self.gpus - held[key]})
                for key in self.nodes
                if key not in self.cut_off | self.draining
            }
            return Cluster(nodes, own=self.nodes[0], for_gateways=list(nodes) if call.for_gateways else ())

        self._later(call, 0.01, cluster)

    def _start(self, call, _):
        program = Program(
            f"program{next(self._ids)}", call.node or self.nodes[0], not isinstance(call.member, Worker)
        )
        self.programs[program.id] = self._numbers[call.number] = program
        if program.node in self.draining:  # the coordinator has yet to see that
            self.give_notice(program)

        def started():
            program.has_started = self.answers(program) and self.random.random() >= self.mishaps
            return self._process(call.number, program) if program.has_started else UnavailableError("No.")

        self._later(call, self.random.uniform(0.5, 3), started)

    def _stop(self, call, _):
        program = self._numbers[call.unwanted.number]
        if program.has_started and self.answers(program):
            assert not program.is_gateway or len(self.serving(True)) > 1, "the last gateway is stopped"
            for key in program.plans:
                self._check_unused(key, program)
        self.kill(program)
        self._later(call, 0.01, lambda: None)

    def _draingateway(self, call, program):
        self._later(call, 1, lambda: self.kill(program))

    def _dismiss(self, call, program):
        program.ends_at = min(program.ends_at, self.now + REQUEST_SECONDS)
        self._ask(call, program, 0.01, lambda: None)

    def _watch(self, call, program):
        self._watches[call] = program

    def _probe(self, call, program):
        def verdict():
            if program.node in self.cut_off:
                return Verdict.SILENT if set(self.nodes[1:]) - self.cut_off else Verdict.ISOLATED
            return Verdict.DEAD if program.is_dead else Verdict.SILENT if program.is_frozen else Verdict.ALIVE

        self._later(call, 0.01 if program.is_dead or self.answers(program) else 1.5, verdict)

    def _load(self, call, program):
        def load():
            outcomes = []
            for spec, *_ in call.loads[: self.random.randint(1, 40)]:
                if spec.id in self.poisoned:
                    self.kill(program)
                if not self.answers(program):
                    return [*outcomes, calls.WorkerDied("It has died.")]
                is_refused = self.random.random() < self.mishaps / 10
                program.plans |= set() if is_refused else {spec.id}
                outcomes.append(BackendError("The device is busy.") if is_refused else None)
            return outcomes

        self._later(call, 40 if self.random.random() < self.mishaps else self.load_seconds, load)

    def _unload(self, call, program):
        for replica in call.replicas if self.answers(program) else ():
            self._check_unused(replica.plan.spec.id, program)

        def unload():
            if self.random.random() < 4 * self.mishaps:
                return UnavailableError("An engine holds the GIL.")
            return program.plans.difference_update(each.plan.spec.id for each in call.replicas)

        self._ask(call, program, 0.01, unload)

    def _link(self, call, program):
        def link():
            if not self.can_link:
                return UnavailableError("There is no route between them.")
            if is_linked := self.answers(program) and self.answers(peer):
                program.links.add(peer.id)
                peer.links.add(program.id)
            return is_linked

        peer = self._numbers[call.peer_number]
        self._later(call, 0.01 if self.answers(program) and self.answers(peer) else 10, link)

    def _forget(self, call, program):
        self._ask(call, program, 0.01, lambda: program.links.difference_update(call.addresses))

    def _announce(self, call, gateway):
        def update():
            before, old = gateway.sending_to(), gateway.table
            gateway.table, gateway.catalogue = call.table, call.catalogue
            for key in set(gateway.offered()) & old.plans.keys():
                for was, now in zip(old.plans[key].replicas, call.table.plans[key].replicas, strict=True):
                    assert (
                        self._any_healthy(key, now)
                        or not self._any_healthy(key, was)
                        or could_not_know(key, now)
                    ), "a stage has lost its last healthy replica"
            for key, worker in gateway.sending_to() - before:
                program = self.programs.get(worker)
                assert program is None or key in program.plans, "a replica is routed before it is loaded"
            gateway.in_use |= dict.fromkeys(before - gateway.sending_to(), self.now + REQUEST_SECONDS)
            return {}

        def could_not_know(key, workers):
            return any(worker in believed for worker in workers)

        believed = {each.process.id for each in self.observed.workers if each.health is Health.UP}
        self._ask(call, gateway, 0.01, update)

    def _poll(self, call, gateway):
        def report():
            workers = {}
            for key, worker in self._needed_by(gateway):
                workers.setdefault(key, set()).add(worker)
            traffic = {key: Traffic(1, own) for key, own in workers.items()}
            return Report(gateway.table.version, traffic, is_leaving=gateway.ends_at < math.inf)

        self._ask(call, gateway, call.wait, report)

    def _needed_by(self, gateway):
        return gateway.sending_to() | {pair for pair, until in gateway.in_use.items() if until > self.now}

    def _any_healthy(self, key, workers):
        found = (self.programs.get(worker) for worker in workers)
        return any(each and self.answers(each) and key in each.plans for each in found)

    def _check_unused(self, key, program):
        for gateway in self.serving(True):
            assert (key, program.id) not in self._needed_by(gateway), "a replica goes while it has requests"


def _without_specs(table):
    return replace(table, plans={key: (each.replicas, each.problem) for key, each in table.plans.items()})
