"""The coordinator's policy, as one pure function. It reads no clock, calls nothing and changes nothing."""

from dinfer.serving.coordinator.control import (
    leaving_rules,
    link_rules,
    placement_rules,
    plan_rules,
    process_rules,
    replica_rules,
)
from dinfer.serving.coordinator.control.decisions import Action
from dinfer.serving.coordinator.control.desired import Desired
from dinfer.serving.coordinator.control.observed import Observed

# Each of these may count on the earlier ones having nothing left to do.
_DECIDING = (
    plan_rules.follow_desired,
    link_rules.pair_neighbours,
    replica_rules.serve_linked,
    process_rules.replace_lost,
    placement_rules.keep_counts,
    plan_rules.advance_new_plans,
    placement_rules.place,
    replica_rules.settle,
    placement_rules.remove_workers,
    leaving_rules.replace_leaving,
    process_rules.count_gateways,
    placement_rules.rebalance,
)
_CALLING = (
    process_rules.start_and_stop,
    process_rules.watch,
    replica_rules.load_and_unload,
    link_rules.link_neighbours,
    process_rules.inform_gateways,
)


def reconcile(desired: Desired, observed: Observed, now: float) -> list[Action]:
    """The actions to begin now. Once they have begun it is asked again, until it gives none."""
    for rule in _DECIDING:
        if actions := list(rule(desired, observed, now)):
            return actions
    return [action for rule in _CALLING for action in rule(desired, observed, now)]
