"""OpenAI's completions and chats. The core gives the body as text, and sends each answer's as it is."""

import json
import secrets
import time
from typing import TYPE_CHECKING, Any

from dinfer.errors import InputError
from dinfer.serving.generation.answering import Answer, Form, Order, as_tensor
from dinfer.serving.generation.settings import (
    checked_text,
    read_object,
    read_settings,
    take_flag,
    unsuited,
    without_nulls,
)
from dinfer.serving.generation.text import Ending
from dinfer.serving.generation.triton import TEXT_OUTPUT

if TYPE_CHECKING:
    from dinfer.serving.generation.language import Language

_COMPLETION_TOKENS = 16
# Parsing holds the GIL, so millions of values would stall every stream. Commas are quick to count.
_SPARE_COMMAS, _COMMAS_PER_TOKEN = 2**16, 8
# No other is taken, since a template may make a special token of a role.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def read_order(body: str, is_chat: bool, model: str, language: "Language") -> Order:
    if (commas := body.count(",")) > _SPARE_COMMAS + _COMMAS_PER_TOKEN * language.max_context:
        raise InputError(
            f"The body has {commas} commas, but the context holds {language.max_context} tokens."
        )
    fields = read_object("The body", body)
    fields.pop("model", None)
    if not isinstance(options := fields.pop("stream_options", {}), dict):
        raise unsuited("stream_options", "an object", options)
    streams, with_usage = take_flag(fields, "stream"), take_flag(without_nulls(options), "include_usage")
    form = _Completion(model, is_chat, streams, with_usage)
    if not is_chat:
        prompt = fields.pop("prompt", None)
        settings = read_settings({"max_tokens": _COMPLETION_TOKENS} | fields)
        return Order(_prompt(prompt, language), settings, form)
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    messages = fields.pop("messages", None)
    settings = read_settings(fields)
    if not isinstance(messages, list) or not messages:
        raise unsuited("messages", "a list of at least one message", messages)
    if len(messages) > language.max_context:
        raise language.too_long(f"over {len(messages)}")
    return Order(language.encode_chat([_message(*each) for each in enumerate(messages)]), settings, form)


def _prompt(given: Any, language: "Language") -> list[int]:
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str | list):
        given = given[0]
    if isinstance(given, str):
        return language.encode(checked_text("prompt", given))
    if not isinstance(given, list) or set(map(type, given)) - {int}:
        raise unsuited("prompt", "one string or one list of tokens", given)
    return language.checked(given)


def _message(place: int, given: Any) -> dict[str, str]:
    name = f"messages[{place}]"
    if not isinstance(given, dict):
        raise unsuited(name, "an object", given)
    fields = without_nulls(given)
    role, content = fields.pop("role", None), fields.pop("content", None)
    if not isinstance(role, str) or role not in _ROLES:
        raise unsuited(f"{name}.role", "system, developer, user or assistant", role)
    if isinstance(content, list):
        if any(not isinstance(part, dict) or part.get("type") != "text" for part in content):
            raise InputError(f"Each part of '{name}.content' must have the type 'text'.")
        content = "\n".join(checked_text(f"{name}.content.text", part.get("text")) for part in content)
    message = {"role": _ROLES[role], "content": checked_text(f"{name}.content", content)}
    if "name" in fields:
        message["name"] = checked_text(f"{name}.name", fields.pop("name"))
    if others := [key for key, value in fields.items() if value != []]:
        raise InputError(f"{name!r} has {others[0][:80]!r}, which is not supported.")
    return message


class _Completion(Form):
    def __init__(self, model: str, is_chat: bool, streams: bool, with_usage: bool) -> None:
        self.streams, self._is_chat, self._with_usage = streams, is_chat, with_usage
        chat = "chat.completion.chunk" if streams else "chat.completion"
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if with_usage else {})
        self._needs_role = is_chat
        # All but the text is written once, and not for each token.
        self._before, _, self._after = self._json(choices=[self._choice({"content": ""})]).rpartition('""')

    def part(self, text: str) -> Answer:
        if self._needs_role:
            self._needs_role = False
            return _answer(self._json(choices=[self._choice({"role": "assistant", "content": text})]))
        return _answer(f"{self._before}{json.dumps(text)}{self._after}")

    def last(self, text: str, ending: Ending) -> list[Answer]:
        reason, prompt, generated = ending
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        if not self.streams:
            choice = self._choice({"role": "assistant", "content": text, "refusal": None}, reason)
            return [_answer(self._json(choices=[choice], usage=usage))]
        answers = [self.part(text)] if text or self._needs_role else []
        answers.append(_answer(self._json(choices=[self._choice({}, reason)])))
        if self._with_usage:
            answers.append(_answer(self._json(choices=[], usage=usage)))
        return [*answers, _answer("[DONE]")]

    def _choice(self, message: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        chat = {"delta" if self.streams else "message": message}
        said = chat if self._is_chat else {"text": message.get("content", "")}
        return {"index": 0, **said, "logprobs": None, "finish_reason": reason}

    def _json(self, **fields: Any) -> str:
        return json.dumps(self._head | fields, separators=(",", ":"))


def _answer(text: str) -> Answer:
    return {TEXT_OUTPUT: as_tensor(text)}
