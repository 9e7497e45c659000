"""Plans as pictures: text for Graphviz, and a page for a browser."""

from dinfer.pictures.dot import plan_to_dot

__all__ = ["plan_to_dot"]
