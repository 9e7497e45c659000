"""Chooses a plan, by measuring where that is asked for."""

from dinfer.measure.tuning.choose import choose_plan

__all__ = ["choose_plan"]
