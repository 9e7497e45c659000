"""Reads what generating needs from a model's export, or says what it lacks."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import Any

from dinfer.compiler.network import ModelSource, label_of
from dinfer.errors import ModelError, UsageError, brief
from dinfer.ir.graph import Graph
from dinfer.options.model import USUAL_CONTEXT, GenerationOptions
from dinfer.serving.generation import exports
from dinfer.serving.generation.exports import Export
from dinfer.serving.generation.files import LanguageFiles

_CONTEXT_KEYS = "context_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"


def check_libraries() -> None:
    if absent := [name for name in ("tokenizers", "jinja2") if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"Generating text needs {' and '.join(absent)}; run `pip install 'dinfer[generate]'`."
        )


def could_generate(graph: Graph) -> bool:
    if graph.dialect != "onnx":
        return False
    from dinfer.ir.dialects.onnx.decoders.interface import has_cache

    return has_cache(graph)


def read_decoder(
    source: ModelSource, graph: Graph, options: GenerationOptions
) -> tuple[Graph, LanguageFiles]:
    """`graph` is what the file at `source` holds."""
    from dinfer.ir.dialects.onnx.decoders import Sizes, as_decoder

    config, context, files = read_export(source, graph, options)
    heads, hidden = _count(config, "num_attention_heads", "n_head"), _count(config, "hidden_size", "n_embd")
    sizes = Sizes(
        _count(config, "head_size", "head_dim") or (hidden // heads if hidden and heads else None),
        _count(config, "num_key_value_heads") or heads,
    )
    with _refusing(source):
        return as_decoder(graph, sizes, context, options.max_streams), files


def read_export(
    source: ModelSource, graph: Graph, options: GenerationOptions
) -> tuple[Mapping[str, Any], int, LanguageFiles]:
    """Its config, the context to serve it with, and its other files. It quickly finds most mistakes."""
    from dinfer.ir.dialects.onnx.decoders.interface import find_interface

    with _refusing(source):
        if graph.dialect != "onnx" or not isinstance(source, str | os.PathLike):
            raise ModelError("only an ONNX file can be a decoder")
        config = _config(export := Export(source))
        if config.get("is_encoder_decoder") or "encoder" in config:
            raise ModelError("its config shows an encoder-decoder, and only decoders are supported")
        find_interface(graph)
        if not config:
            raise ModelError(_lacking(f"{exports.CONFIG} or {exports.GENAI_CONFIG}"))
        own = _count(config, *_CONTEXT_KEYS)
        if own and (options.max_context or 0) > own:
            raise ModelError(f"max_context is {options.max_context}, but its own context is {own} tokens")
        context = options.max_context or min(own or USUAL_CONTEXT, USUAL_CONTEXT)
        return config, context, _language_files(export, config)


@contextlib.contextmanager
def _refusing(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except ModelError as why:
        raise ModelError(f"Cannot generate text with {label_of(source)}: {str(why).rstrip('.')}.") from None


def _lacking(name: str) -> str:
    return f"there is no {name} beside it, or one folder up"


def _config(export: Export) -> dict[str, Any]:
    """The keys of both kinds of config, and of the sections that describe the decoder, as one."""
    plain, genai = export.json(exports.CONFIG), _section(export.json(exports.GENAI_CONFIG), "model")
    sections = plain, _section(plain, "text_config"), genai, _section(genai, "decoder")
    return {key: value for section in sections for key, value in section.items() if value is not None}


def _section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return section if isinstance(section := config.get(key), dict) else {}


def _count(config: Mapping[str, Any], *keys: str) -> int | None:
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), None)


def _language_files(export: Export, config: Mapping[str, Any]) -> LanguageFiles:
    if not (tokenizer := export.json(exports.TOKENIZER)):
        raise ModelError(_lacking(exports.TOKENIZER))
    settings = export.json(exports.TOKENIZER_CONFIG)
    special = dict(_special_tokens(export.json(exports.TOKEN_NAMES))) | dict(_special_tokens(settings))
    stated = export.json(exports.GENERATION_CONFIG).get("eos_token_id")
    stated = config.get("eos_token_id") if stated is None else stated
    ends = [*stated] if isinstance(stated, list) else [] if stated is None else [stated]
    try:
        ends += (
            x["id"] for x in tokenizer.get("added_tokens", ()) if x["content"] == special.get("eos_token")
        )
    except (KeyError, TypeError):
        raise ModelError(
            f"each of the added_tokens in its {exports.TOKENIZER} needs an id and a content"
        ) from None
    if not ends or not all(type(each) is int for each in ends):
        raise ModelError(
            f"its configs' eos_token_id must be a token or a list of them, not {brief(repr(stated), 60)}"
        )
    template = export.text(exports.CHAT_TEMPLATE) or _template(settings.get("chat_template"))
    return LanguageFiles(export.text(exports.TOKENIZER), template, special, tuple(dict.fromkeys(ends)))


def _special_tokens(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str):
            yield key, content


def _template(stated: object) -> str:
    """A model may have several, by name."""
    if isinstance(stated, list):
        named = (each for each in stated if isinstance(each, dict) and each.get("name") == "default")
        stated = next((each.get("template") for each in named), None)
    return stated if isinstance(stated, str) else ""
