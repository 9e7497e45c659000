"""From a graph to a plan. Planning is pure: backends' answers and costs come in as data."""

from dinfer.compiler.planner.plan import MEM_COPY, Partition, Plan, Stage
from dinfer.compiler.planner.planning import Advisor, make_plan

__all__ = ["MEM_COPY", "Advisor", "Partition", "Plan", "Stage", "make_plan"]
