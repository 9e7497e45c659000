"""Throughput as an SVG picture: a panel for each model, and a bar for each contender."""

import math
from collections.abc import Iterator
from html import escape

from contenders.contender import CONCURRENCY
from contenders.figures import (
    DINFER,
    ENGINE,
    LABELS,
    RAY_SERVE,
    THROUGHPUT,
    TRITON,
    TRITON_BATCHED,
    TUNED,
    Figures,
)

_COLOURS = {
    ENGINE: "#b8bec6",
    TRITON: "#e0a030",
    RAY_SERVE: "#b08ac0",
    DINFER: "#3b82d6",
    TRITON_BATCHED: "#f0cc88",
    TUNED: "#9cc3ee",
}
_COLUMNS, _PANEL, _LABEL, _BAR, _ROW, _TOP = 2, 450, 175, 215, 20, 64


def draw(figures: Figures) -> str:
    names = figures.contenders(THROUGHPUT)
    panel_height = (len(names) + 2) * _ROW
    width, height = _COLUMNS * _PANEL, _TOP + math.ceil(len(figures.models) / _COLUMNS) * panel_height
    note = "Bars are medians, lines ranges. Each model has its own scale. Triton has its Python backend."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="12" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="12" y="24" font-size="16">Requests a second at concurrency {CONCURRENCY}</text>',
        f'<text x="12" y="43" fill="#59636e">{note}</text>',
    ]
    for place, model in enumerate(figures.models):
        row, column = divmod(place, _COLUMNS)
        lines.append(f'<g transform="translate({column * _PANEL} {_TOP + row * panel_height})">')
        lines += [*_panel(figures, model, names), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _panel(figures: Figures, model: str, names: list[str]) -> Iterator[str]:
    rates = {name: figures.values(THROUGHPUT, model, name) for name in names}
    scale = _BAR / max(map(max, rates.values()))
    yield f'<text x="{_LABEL}" y="12" font-weight="bold">{escape(model)}</text>'
    for row, (name, values) in enumerate(rates.items(), 1):
        y, middle = row * _ROW, figures.median(THROUGHPUT, model, name)
        low, high = (_LABEL + value * scale for value in (min(values), max(values)))
        yield f'<text x="{_LABEL - 8}" y="{y + 12}" text-anchor="end">{LABELS[name]}</text>'
        yield f'<rect x="{_LABEL}" y="{y}" width="{middle * scale:.1f}" height="16" fill="{_COLOURS[name]}"/>'
        yield f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="#1f2328"/>'
        yield f'<text x="{high + 6:.1f}" y="{y + 12}">{middle:,.0f}</text>'
