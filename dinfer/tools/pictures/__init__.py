"""Plans as pictures: text for Graphviz, and a page for a browser."""

from dinfer.tools.pictures.dot import plan_to_dot
from dinfer.tools.pictures.page import plan_to_html

__all__ = ["plan_to_dot", "plan_to_html"]
