"""What marks a graph as a language model's decoder."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from dinfer.ir.graph.graph import Graph, State

DECODER = "decoder"
"""In the `details` of such a graph and of its subgraphs: the fields of a Decoder."""

CACHE_GROWS = "cache_grows"
"""In the `details` of what a backend gets of such a graph, where nearly every run has shapes that are new:
whether each run's outputs are also larger than the last's."""

PIECE = 64
"""The tokens of a prompt that one step takes. Other streams wait for that long."""


class Decoder(NamedTuple):
    """Its graph's state is its cache. Each such tensor has a row for each stream, and its initial shape is 0
    along the axis that has a column for each token. The names are those of the whole graph's tensors."""

    tokens: str
    """The input of [rows, new tokens]."""
    logits: str
    """The output of [rows, 1, vocabulary], for the last token."""
    max_context: int
    max_streams: int
    """Of one gateway."""
    mask: str = ""
    """The input of [rows, columns + new tokens]. It is empty if there is none, as are the next two."""
    positions: str = ""
    columns: str = ""
    """The input of [1] that has the cache's number of columns, so that no layer reads a cache's shape."""
    in_place: bool = False
    """Whether its operators write each row's new tokens after its earlier ones, in a buffer of any length.
    Otherwise they append columns, and shorter rows are padded on the left."""
    mixes_tokens: bool = False
    """Whether a token's result depends on those that run with it, as under dynamic quantization."""


def decoder_of(graph: Graph) -> Decoder | None:
    return Decoder(**graph.details[DECODER]) if DECODER in graph.details else None


def token_bytes(graph: Graph, cache: Iterable[State]) -> int:
    """What one token takes in these tensors."""
    columns = (
        replace(graph.tensors[x.before], shape=tuple(n or 1 for n in x.initial_shape or ())) for x in cache
    )
    return sum(column.static_bytes or 0 for column in columns)
