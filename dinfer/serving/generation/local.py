"""A decoder in this process."""

import contextlib
import os
from collections.abc import Iterator

from dinfer import _core
from dinfer.compiler.network import default_name, read_graphs
from dinfer.ir.graph.decoder import decoder_of, token_bytes
from dinfer.loading import load_hosts, pick_graph
from dinfer.runtime.load_settings import LoadSettings
from dinfer.serving.generation.exports import model_in
from dinfer.serving.generation.files import Generation
from dinfer.serving.generation.reading import check_libraries, read_decoder
from dinfer.serving.generation.steps import find_abilities


@contextlib.contextmanager
def open_decoder(
    source: str | os.PathLike[str], settings: LoadSettings, plan: str | os.PathLike[str] | None = None
) -> Iterator[tuple[_core.Executor, _core.Plan, Generation]]:
    """`source` is the model's file, or its export as a whole. `plan` is a saved one."""
    check_libraries()
    file = model_in(source)
    graph, settings = pick_graph(file, read_graphs(file), None, settings.overridden({"generate": True}), plan)
    graph, files = read_decoder(file, graph, settings)
    decoder = decoder_of(graph)
    assert decoder is not None
    _, hosts = load_hosts(graph, default_name(file), settings)
    with contextlib.closing(hosts):
        abilities = find_abilities(hosts.executor, hosts.routed, decoder)
        yield (
            hosts.executor,
            hosts.routed,
            Generation(decoder, files, abilities, token_bytes(graph, graph.state)),
        )
