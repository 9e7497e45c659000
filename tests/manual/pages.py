"""The project's Markdown, parsed."""

import re

from markdown_it import MarkdownIt

from tests.support.processes import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens(page):
    parsed = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [each for block in parsed for each in (block, *(block.children or ()))]


def fences(page):
    """Each block's language and text."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def links(page):
    kinds = {"link_open": "href", "image": "src"}
    return [token.attrs[kinds[token.type]] for token in tokens(page) if token.type in kinds]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = (found[place + 1].content for place, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
