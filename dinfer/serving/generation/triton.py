"""Text over Triton's protocol, with the names of its vLLM backend."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dinfer.errors import InputError
from dinfer.ir.graph import STRING, Array, TensorInfo
from dinfer.serving.generation.answering import Answer, Form, Order, as_tensor
from dinfer.serving.generation.settings import read_object, read_settings, take_flag, without_nulls
from dinfer.serving.generation.text import Ending

if TYPE_CHECKING:
    from dinfer.serving.generation.language import Language

TEXT_INPUT, TEXT_OUTPUT, CHAT, SETTINGS = "text_input", "text_output", "chat", "sampling_parameters"
FINISH_REASON, INPUT_TOKENS, OUTPUT_TOKENS = "finish_reason", "num_input_tokens", "num_output_tokens"

_LONGEST_SETTINGS = 2**17  # every stream waits while they are parsed

_OPTIONAL: Mapping[str, Any] = {
    "max_tokens": np.int32,
    "temperature": np.float32,
    "top_p": np.float32,
    "seed": np.int64,
    "stop": STRING,
    "ignore_eos": bool,
    "stream": bool,
    "exclude_input_in_output": bool,
    SETTINGS: STRING,
    CHAT: bool,
}
_OUTPUTS: Mapping[str, Any] = {
    TEXT_OUTPUT: STRING,
    FINISH_REASON: STRING,
    INPUT_TOKENS: np.uint32,
    OUTPUT_TOKENS: np.uint32,
}


def tensors(has_template: bool) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """The inputs and the outputs."""
    optional = [
        TensorInfo(name, np.dtype(dtype), (None if name == "stop" else 1,), optional=True)
        for name, dtype in _OPTIONAL.items()
        if has_template or name != CHAT
    ]
    outputs = [TensorInfo(name, np.dtype(dtype), (1,)) for name, dtype in _OUTPUTS.items()]
    return [TensorInfo(TEXT_INPUT, STRING, (1,)), *optional], outputs


def read_order(
    inputs: Mapping[str, Array], parameters: Mapping[str, Any], is_whole: bool, language: "Language"
) -> Order:
    """An input counts before `sampling_parameters`, and that before a parameter."""
    given = {name: value_of(name, array) for name, array in inputs.items()}
    fields = {
        key: value for key, value in parameters.items() if key != "id" and not key.startswith("triton_")
    }
    if len(packed := str(given.pop(SETTINGS, fields.pop(SETTINGS, "{}")))) > _LONGEST_SETTINGS:
        raise InputError(f"{SETTINGS!r} may have {_LONGEST_SETTINGS} characters, not {len(packed)}.")
    fields = without_nulls(fields | read_object(repr(SETTINGS), packed) | given)
    text, is_chat = fields.pop(TEXT_INPUT), take_flag(fields, CHAT)
    streams = take_flag(fields, "stream", True) and not is_whole
    echo = "" if take_flag(fields, "exclude_input_in_output", True) else text
    settings = read_settings(fields)
    prompt = language.encode_chat([{"role": "user", "content": text}]) if is_chat else language.encode(text)
    return Order(prompt, settings, _Tensors(streams, echo))


def value_of(name: str, array: Array) -> Any:
    if array.dtype != STRING:
        # A float32 of 0.7 is to sample as JSON's 0.7 does.
        return float(str(array[0])) if array.dtype == np.float32 else array.item()
    try:
        texts = [each.decode() for each in array]
    except UnicodeDecodeError:
        raise InputError(f"The input {name!r} is not UTF-8.") from None
    return texts if name == "stop" else texts[0]


class _Tensors(Form):
    def __init__(self, streams: bool, echo: str) -> None:
        self.streams, self._echo = streams, echo

    def part(self, text: str) -> Answer:
        text, self._echo = self._echo + text, ""
        return {TEXT_OUTPUT: as_tensor(text)}

    def last(self, text: str, ending: Ending) -> list[Answer]:
        counts = {INPUT_TOKENS: ending.prompt_tokens, OUTPUT_TOKENS: ending.generated_tokens}
        answer = self.part(text) | {FINISH_REASON: as_tensor(ending.reason)}
        return [answer | {name: np.array([count], np.uint32) for name, count in counts.items()}]
