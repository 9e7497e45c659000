"""Chat templates, in a sandbox with what Hugging Face's transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dinfer.errors import InputError, ModelError, brief

Message = Mapping[str, str]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except TemplateSyntaxError as error:
            raise ModelError(f"Line {error.lineno} of the chat template is wrong: {error.message}") from None

    def render(self, messages: Sequence[Message]) -> str:
        """It ends where the assistant's answer begins."""
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except InputError:
            raise
        except Exception as error:
            raise ModelError(f"The chat template failed on these messages: {brief(error)}") from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none of it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
