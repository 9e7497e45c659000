"""Turns a language model's export into a graph that keeps its cache as state, and scores one token."""

from dataclasses import replace

from dinfer.ir.dialects.onnx.decoders.interface import TOKENS, Sizes, find_interface, with_cache_as_state
from dinfer.ir.dialects.onnx.decoders.last_token import scoring_the_last_token
from dinfer.ir.dialects.onnx.decoders.merged import with_past_branch
from dinfer.ir.dialects.onnx.decoders.sizes import with_sizes_from_inputs, with_tokens_as_given
from dinfer.ir.dialects.onnx.shapes import infer
from dinfer.ir.graph import Graph, State
from dinfer.ir.graph.decoder import DECODER, Decoder

__all__ = ["Sizes", "as_decoder"]


def as_decoder(graph: Graph, sizes: Sizes, max_context: int, max_streams: int) -> Graph:
    """A ModelError ends a sentence about why it cannot generate text."""
    interface = find_interface(graph)
    graph = with_cache_as_state(with_tokens_as_given(with_past_branch(graph)), interface, sizes)
    graph = infer(scoring_the_last_token(infer(graph), interface.logits))
    graph, columns = with_sizes_from_inputs(graph)
    decoder = Decoder(
        tokens=TOKENS,
        logits=interface.logits,
        max_context=max_context,
        max_streams=max_streams,
        mask=interface.mask,
        positions=interface.positions,
        columns=columns,
        in_place=all(_is_updated_in_place(graph, state) for state in graph.state),
        mixes_tokens=any(
            map(_quantizes_dynamically, (x.op_type for each in graph.layers for x in each.walk()))
        ),
    )
    return replace(graph, details={**graph.details, DECODER: decoder._asdict()})


def _is_updated_in_place(graph: Graph, state: State) -> bool:
    writer = graph.producers.get(state.after)
    return (
        writer is not None
        and writer.op_type == "com.microsoft:GroupQueryAttention"
        and (state.before, state.after) in zip(writer.inputs[3:5], writer.outputs[1:3], strict=False)
        and list(graph.consumers[state.before]) == [writer]
        and state.after not in graph.consumers
    )


def _quantizes_dynamically(op_type: str) -> bool:
    return op_type.removeprefix("com.microsoft:").startswith("DynamicQuantize")
