"""The control loop's policy, on a simulated cluster."""

import pickle
from collections import Counter
from dataclasses import replace

import pytest

from dinfer.serving.coordinator.control import calls, decisions
from dinfer.serving.coordinator.control.observed import Phase
from dinfer.serving.coordinator.control.reconcile import reconcile
from tests.serving.coordinator.simulation import Simulation

FAULTS = "kill kill freeze gateway node version version scale restart notice notice drain".split()


class Manager:
    """Brings in one version at a time, and plans all the models again when it is restarted."""

    def __init__(self, world, specs):
        self.world, self.serving, self.waiting = world, {spec.name: spec for spec in specs}, []

    def restart(self):
        self.world.restart_coordinator()
        self.waiting = list(self.serving.values())

    def run(self, seconds):
        end = self.world.now + seconds
        self.world.run_until(lambda: self.step() or self.world.now > end)
        self.world.run(end - self.world.now)

    def step(self):
        """Whether it has nothing left to do."""
        world = self.world
        if not self.waiting:
            return True
        spec = self.waiting[0]
        if world.desired.plans.get(spec.id) is not spec:
            world.want(spec)
        elif world.phase(spec) is Phase.READY:
            self.serving[spec.name] = self.waiting.pop(0)
        elif world.phase(spec) is Phase.FAILED and spec is not self.serving[spec.name]:
            self.waiting.pop(0)
        elif world.phase(spec) is Phase.FAILED:  # a start that fails is tried again
            self.restart()
        if not self.waiting:
            world.offer(list(self.serving.values()))
        return False


def storm(world, shapes, faults):
    rng = world.random
    specs = [world.plan(f"model{number}", *shape) for number, shape in enumerate(shapes)]
    world.serve(*specs)
    manager, world.mishaps = Manager(world, specs), 0.05
    for _ in range(faults):
        fault = rng.choice(FAULTS)
        victims = world.serving(is_gateway=fault == "gateway")
        name = rng.choice(list(manager.serving))
        if fault in ("kill", "freeze", "gateway"):
            for victim in rng.sample(victims, min(len(victims), rng.choice([1, 1, 1, 3]))):
                victim.is_frozen = True
                if fault == "kill" or (fault == "gateway" and rng.random() < 0.5):
                    world.kill(victim)
        elif fault == "notice":
            for victim in rng.choices(victims, k=2) if (victims := victims + world.serving(True)) else ():
                world.give_notice(victim)
        elif fault == "drain" and len(world.nodes) > 1:
            world.drain(node := rng.choice(world.nodes[1:]))
            world.nodes[world.nodes.index(node)] += "+"
        elif fault == "node" and len(world.nodes) > 2:
            world.cut_off.add(node := rng.choice(world.nodes[1:]))
            manager.run(rng.uniform(8, 30))
            for program in [each for each in world.programs.values() if each.node == node]:
                world.kill(program)
            world.cut_off.clear()
        elif fault == "version" and not manager.waiting:
            manager.waiting.append(world.plan(name, *shapes[int(name[5:])]))
            world.poisoned |= {manager.waiting[0].id} if rng.random() < 0.2 else set()
        elif fault == "scale" and not manager.waiting:
            spec = manager.serving[name]
            count = max(spec.stages[0].request.least + rng.choice([-2, -1, 1, 2]), 1)
            world.scale(spec.id, rng.randrange(len(spec.stages)), count)
        elif fault == "restart":
            manager.restart()
        manager.run(rng.choice([0, 0.4, 1, 3, 8]))
    world.mishaps = 0
    world.run_until(manager.step)
    world.settle()


@pytest.mark.parametrize("seed", range(40))
def test_a_small_cluster_comes_through_random_faults(seed):
    world = Simulation(seed, nodes=1 + seed % 5, gateways=1 + (seed % 5 > 2))
    rng = world.random
    shapes = [(rng.randint(1, 3), rng.randint(1, 3), rng.randint(0, 1)) for _ in range(rng.randint(1, 4))]
    storm(world, shapes, faults=20)


def test_100_nodes_and_400_workers_come_through_random_faults():
    world = Simulation(0, nodes=100, gateways=3)
    storm(world, [(4, 10, 1)] * 10, faults=12)
    assert len(world.serving(is_gateway=False)) >= 390


def serving(nodes=3, gateways=1, stages=2, replicas=2):
    world = Simulation(0, nodes, gateways)
    world.serve(spec := world.plan("model", stages, replicas))
    world.history.clear()
    return world, spec


def taken(world, kind):
    return [action for action in world.history if isinstance(action, kind)]


def test_it_changes_nothing_and_gives_the_same_answer_twice():
    world, _ = serving()
    world.kill(world.serving(is_gateway=False)[0])
    world.want(world.plan("other", 2, 2))
    kinds = Counter()

    def is_pure():
        state = world.desired, world.observed
        reconcile(*state, world.now)  # it may fill a cache
        before = pickle.dumps(state)
        first, second = ([type(each) for each in reconcile(*state, world.now + 5)] for _ in range(2))
        assert (first, pickle.dumps(state)) == (second, before)
        kinds.update(first)
        return world.now > end

    end = world.now + 8
    world.run_until(is_pure)
    assert kinds


def test_a_frozen_gateway_holds_up_neither_a_repair_nor_a_new_version():
    world, _ = serving(gateways=2)
    frozen, healthy = world.serving(is_gateway=True)
    frozen.is_frozen = True
    world.kill(lost := world.serving(is_gateway=False)[0])
    world.run_until(lambda: lost.id not in healthy.table.workers, most_seconds=5)
    world.want(new := world.plan("model", 2, 2))
    world.run_until(lambda: world.phase(new) is Phase.READY, most_seconds=5)
    world.offer([new])
    world.settle()
    assert frozen.is_dead


@pytest.mark.parametrize("nodes", [2, 5])
def test_a_coordinator_that_is_cut_off_for_a_moment_replaces_nothing(nodes):
    world, _ = serving(nodes, gateways=2)
    world.cut_off = set(world.nodes[1:])
    world.run(12)
    assert taken(world, calls.Probe)
    world.cut_off.clear()
    world.settle()
    assert not taken(world, decisions.Replace)


def test_if_the_other_nodes_stay_away_their_workers_are_replaced_after_all():
    world, _ = serving(nodes=2)
    world.cut_off = {world.nodes[1]}
    world.run_until(lambda: world.observed.replacements == 2, most_seconds=30)


def test_a_silence_that_began_while_the_coordinator_stood_still_does_not_count():
    world, _ = serving()
    (worker := world.serving(is_gateway=False)[0]).is_frozen = True
    world.run_until(lambda: taken(world, calls.Probe))
    world.observed.awake_since = world.now + 0.1
    world.run_until(lambda: len(taken(world, calls.Probe)) == 2)
    worker.is_frozen = False
    world.settle()
    assert not taken(world, decisions.Replace)


def test_a_version_that_crashes_workers_is_tried_on_one_replica_and_given_up():
    world, old = serving(stages=1, replicas=3)
    world.want(new := world.plan("model", 1, 3))
    world.poisoned.add(new.id)
    world.run_until(lambda: world.phase(new) is Phase.FAILED)
    assert "Workers crashed each time" in str(world.observed.plans[new.id].error)
    assert len({action.member for action in taken(world, decisions.Replace)}) == 1
    world.offer([old])
    world.settle()


def test_a_model_that_crashes_a_successor_is_left_out_and_the_other_goes_on():
    world = Simulation(0, nodes=1)
    world.serve(bad := world.plan("bad"), good := world.plan("good"))
    world.poisoned.add(bad.id)
    world.kill(*world.serving(is_gateway=False))
    world.run(60)
    (gateway,), (worker,) = world.serving(is_gateway=True), world.serving(is_gateway=False)
    assert "'bad' is quarantined" in gateway.table.plans[bad.id].problem
    assert gateway.table.plans[good.id].replicas == [[worker.id]]


def test_a_draining_replica_is_put_back_if_the_last_other_one_dies():
    world, spec = serving(stages=1)
    world.scale(spec.id, 0, 1)
    world.run_until(lambda: taken(world, decisions.Drain))
    (drain,) = taken(world, decisions.Drain)
    (kept,) = (each for each in world.serving(is_gateway=False) if each.id != drain.replica.routed.id)
    world.kill(kept)
    world.settle()
    assert [each.id for each in world.serving(is_gateway=False)] == [drain.replica.routed.id]


def test_a_new_coordinator_starts_nothing_and_loads_nothing():
    world, spec = serving(gateways=2)
    world.restart_coordinator()
    world.serve(spec)
    assert not taken(world, calls.Start | calls.Load | calls.Stop)


def test_workers_move_to_a_node_that_joins_and_the_new_one_serves_first():
    world, _ = serving(nodes=1)
    world.nodes.append("new")
    world.settle()
    assert Counter(each.node for each in world.serving(is_gateway=False)) == {"node0": 2, "new": 2}
    assert len(taken(world, decisions.Move)) == 2


@pytest.mark.parametrize("is_drained", [False, True])
def test_what_is_told_to_stop_has_a_successor_first_which_avoids_a_draining_node(is_drained):
    world, _ = serving(gateways=2, stages=3, replicas=1)
    node = world.serving(is_gateway=True)[1].node
    going = [each for each in world.programs.values() if each.node == node]
    assert {each.is_gateway for each in going} == {False, True}
    world.drain(node) if is_drained else [world.give_notice(each) for each in going]
    world.run_until(lambda: all(each.is_dead for each in going), most_seconds=10)
    world.settle()
    assert [action.node == node for action in taken(world, calls.Start)] == [not is_drained] * 2
    assert not taken(world, decisions.Replace)


def test_a_worker_that_holds_the_only_device_goes_first_and_is_not_called_lost(caplog):
    world = Simulation(0, nodes=1)
    world.worker, world.gpus = replace(world.worker, needs={"GPU": 1}), 1
    world.serve(world.plan("model"))
    world.give_notice(*world.serving(is_gateway=False))
    world.run_until(lambda: world.observed.replacements, most_seconds=10)
    world.settle()
    assert not taken(world, decisions.Move)
    assert ("has stopped" in caplog.text, "Lost" in caplog.text) == (True, False)


def test_a_plan_that_had_begun_to_drain_is_not_adopted_as_wanted():
    """It would be removed under the model that had taken it over."""
    world, old = serving()
    world.want(new := world.plan("model", 2, 2))
    world.run_until(lambda: world.phase(new) is Phase.READY)
    world.offer([new])
    world.run_until(lambda: world.serving(is_gateway=True)[0].offered() == [new.id])
    world.restart_coordinator()
    assert (list(world.observed.plans), list(world.desired.plans)) == ([old.id, new.id], [new.id])
    world.serve(new)


def test_gateways_beyond_the_count_serve_until_the_start_has_succeeded():
    world, spec = serving(gateways=2)
    world.gateways = 1
    world.restart_coordinator()
    world.run(20)
    assert len(world.serving(is_gateway=True)) == 2
    world.serve(spec)
    assert [each.node for each in world.serving(is_gateway=True)] == [world.nodes[0]]


def test_a_worker_that_is_away_keeps_no_new_gateway_from_its_routes_and_catalogue():
    world, spec = serving(nodes=2)
    world.cut_off = {world.nodes[1]}
    world.kill(*world.serving(is_gateway=True))
    world.run_until(lambda: [each.offered() for each in world.serving(is_gateway=True)] == [[spec.id]], 5)


def test_stages_that_cannot_be_linked_fail_each_time_that_they_are_tried():
    world = Simulation(0, nodes=1)
    world.serve(world.plan("other", replicas=2))
    world.can_link = False
    for _ in range(2):
        world.want(spec := world.plan("model", stages=2))
        world.run(5)
        assert "no route between them" in str(world.observed.plans[spec.id].error)


def test_links_grow_only_as_replicas_do_through_repairs_scaling_versions_and_restarts():
    def links():
        return sorted(len(each.links) for each in world.serving(is_gateway=False))

    world, spec = serving(nodes=4, stages=2, replicas=16)
    assert links() == [3] * 32
    for victim in world.serving(is_gateway=False)[::5]:
        world.kill(victim)
    world.settle()
    world.serve(spec := world.plan("model", 2, 16))
    assert links() == [3] * 32
    for count in (17, 18, 64):
        world.scale(spec.id, 0, count)
        world.scale(spec.id, 1, count)
        world.run(5)
    world.settle()
    grown = links()
    assert (len(grown), max(grown) <= 6) == (128, True)
    world.restart_coordinator()
    world.run(10)
    assert links() == grown


def test_the_coordinator_gives_a_stage_its_weights_twice_however_many_replicas_it_has():
    world = Simulation(0, nodes=8)
    world.serve(world.plan("model", replicas=32))
    for victim in world.serving(is_gateway=False)[:20]:
        world.kill(victim)
    world.settle()
    sources = [source for load in taken(world, calls.Load) for source in load.sources]
    assert len(sources) == 52
    assert sources.count(None) in (1, 2)


def test_a_repair_does_not_wait_behind_the_loads_of_a_new_version():
    world, _ = serving(nodes=8, stages=1, replicas=64)
    world.load_seconds = 40
    world.want(world.plan("model", replicas=64))
    world.run(45)
    world.load_seconds = 0.1
    world.kill(world.programs[world.observed.workers[-1].process.id])
    world.run_until(lambda: world.observed.replacements, most_seconds=6)


def test_a_replica_that_was_drained_while_it_was_loaded_again_is_not_put_back_unloaded():
    world, spec = serving(stages=1)
    world.load_seconds = 5
    world.kill(world.serving(is_gateway=False)[0])
    world.run_until(lambda: taken(world, calls.Load))
    for count in (1, 2):
        world.scale(spec.id, 0, count)
        world.run(0.4)
    world.settle()
