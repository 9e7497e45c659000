"""Chooses a plan, by measuring where that is asked for."""

from dinfer.tuning.choose import choose_plan

__all__ = ["choose_plan"]
