"""Plans as pictures: text for Graphviz, and a page for a browser."""

from dinfer.pictures.dot import plan_to_dot
from dinfer.pictures.page import plan_to_html

__all__ = ["plan_to_dot", "plan_to_html"]
