"""What a gateway needs to generate text with a decoder, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dinfer.ir.graph.decoder import Decoder
from dinfer.serving.generation.steps import Abilities


@dataclass(frozen=True)
class LanguageFiles:
    """From the files beside the model."""

    tokenizer: str = field(repr=False)
    """The text of its tokenizer.json."""
    chat_template: str = field(repr=False)
    """Empty for a model that has none, and so only continues texts."""
    special_tokens: Mapping[str, str]
    """By the names that a chat template has for them, such as bos_token."""
    end_tokens: tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    decoder: Decoder
    files: LanguageFiles
    abilities: Abilities
    token_bytes: int
    """What the cache takes for one token, in all stages."""
