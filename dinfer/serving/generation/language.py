"""From a prompt or a chat to tokens, and from tokens to text."""

import itertools
import re
import secrets
from collections.abc import Collection, Container, Sequence

from tokenizers import AddedToken, CompiledTokenizer, Tokenizer

from dinfer.errors import Error, InputError, ModelError, brief
from dinfer.serving.generation.files import LanguageFiles
from dinfer.serving.generation.template import ChatTemplate, Message

# Of a longer text, only as much is encoded as shows that it cannot fit.
_QUICK_CHARACTERS = 2**18
_TAG = re.compile(r"[<\[][\w/|]+[>\]]")


class Language:
    """Making one takes up to seconds, mostly without the GIL. Any thread may use it.

    In a chat, only the template can write a special token. Those that the messages spell are escaped while it
    is rendered. Those that are then in the text become secret aliases, which alone the tokenizer matches.
    """

    def __init__(self, files: LanguageFiles, max_context: int, vocabulary: int = 2**32) -> None:
        self.max_context, self.end_tokens = max_context, frozenset(files.end_tokens)
        self._vocabulary = vocabulary
        self._template = files.chat_template and ChatTemplate(files.chat_template, files.special_tokens)
        # Digits pass through a template's filters as they are.
        self._escape, alias = (str(10**20 + secrets.randbelow(10**20)) for _ in range(2))
        try:
            tokenizer = Tokenizer.from_str(files.tokenizer)
            tokenizer.padding = tokenizer.truncation = None
            plain = tokenizer.compile()
        except ValueError as error:
            raise ModelError(f"The model's tokenizer.json cannot be used: {brief(error)}") from None
        specials = {
            token.content: (number, token)
            for number, token in plain.added_tokens.items()
            if token.special or number in self.end_tokens or token.content in files.special_tokens.values()
        }
        for text in files.special_tokens.values():
            if text not in specials and (number := plain.token_to_id(text)) is not None:
                specials[text] = number, AddedToken(text)
        tokenizer.add_special_tokens([token for _, token in specials.values() if not token.special])
        self._aliases = {text: f"\ue000{alias}{number}\ue000" for text, (number, _) in specials.items()}
        tokenizer.add_tokens(
            [
                AddedToken(self._aliases[text], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for text, (_, token) in specials.items()
            ]
        )
        self._tokenizer = tokenizer.compile()
        numbers = {token.content: number for number, token in self._tokenizer.added_tokens.items()}
        self._aliased = {numbers[self._aliases[text]]: number for text, (number, _) in specials.items()}
        # Some vocabularies have special tokens as words too. One that stands for unknown text may stay.
        unknown = plain.encode("\U0010fffd", add_special_tokens=False).ids
        self._in_a_chat = {n: _spelled(text, plain) for text, (n, _) in specials.items() if n not in unknown}
        self._in_a_chat |= {alias: [number] for alias, number in self._aliased.items()}
        self._first = plain.token_to_id(files.special_tokens.get("bos_token", ""))
        self._special = re.compile(_any_of(specials))
        # A template may join messages, or take words out of one, so even a "<" could become a special token.
        # It must still find the tags that it looks for, such as </think>.
        openings = {text if text[0].isalnum() or text[0].isspace() else text[0] for text in specials}
        tags = {tag for tag in _TAG.findall(files.chat_template) if not self._special.search(tag)}
        self._typed = re.compile(f"(?!{_any_of(tags)})(?:{_any_of(openings)})")

    def encode(self, prompt: str) -> list[int]:
        """Its special tokens count as such, since its writer does a template's work."""
        self._refuse_if_huge(prompt)
        tokens = self._tokenizer.encode(prompt).ids
        return self._fitting(tokens if tokens or self._first is None else [self._first])

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        if not self._template:
            raise InputError("The model has no chat template, so it takes a prompt and not messages.")
        self._refuse_if_huge("\n".join(text for message in messages for text in message.values()))
        escaped = [
            {
                key: text if key == "role" else self._typed.sub(self._escaped, text)
                for key, text in each.items()
            }
            for each in messages
        ]
        try:
            text = self._template.render(escaped)
        except Error as error:
            raise type(error)(brief(self._unescaped(str(error)))) from None
        text = self._unescaped(self._special.sub(lambda found: self._aliases[found[0]], text))
        tokens = self._tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=True).ids
        return self._fitting([each for token in tokens for each in self._in_a_chat.get(token, (token,))])

    def checked(self, tokens: list[int]) -> list[int]:
        """A prompt that a client has encoded."""
        for token in self._fitting(tokens):
            if token < 0 or token in self._aliased or self._tokenizer.id_to_token(token) is None:
                raise InputError(f"The prompt has the token {brief(token, 40)}, which the tokenizer lacks.")
        return tokens

    def decoding(self, prompt: Sequence[int]) -> "Decoding":
        return Decoding(self._tokenizer, prompt, self._aliased)

    def too_long(self, tokens: object) -> InputError:
        return InputError(
            f"The prompt has {tokens} tokens, but the context holds {self.max_context}, with the answer."
        )

    def _escaped(self, found: re.Match[str]) -> str:
        return "".join(f"{self._escape}{ord(char):07}" for char in found[0])

    def _unescaped(self, text: str) -> str:
        first, *others = text.split(self._escape)
        return first + "".join(chr(int(part[:7])) + part[7:] for part in others)

    def _refuse_if_huge(self, text: str) -> None:
        size = _QUICK_CHARACTERS
        while size < len(text):
            if (count := len(self._tokenizer.encode(text[:size]))) > 2 * self.max_context:
                raise self.too_long(f"over {count - 1}")
            size *= 2

    def _fitting(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("The prompt has no tokens.")
        if len(tokens) >= self.max_context:
            raise self.too_long(len(tokens))
        if (last := max(tokens)) >= self._vocabulary:  # its step would fail, and lose other streams' cache
            raise InputError(
                f"The prompt has the token {brief(last, 40)}, but the model has only {self._vocabulary}."
            )
        return tokens


class Decoding:
    """The text of the tokens after a prompt, in whole characters. Special tokens have none.

    The library's own stream cannot be flushed, and fails if a model gives a stray byte after a byte token.
    """

    def __init__(self, tokenizer: CompiledTokenizer, prompt: Sequence[int], unknown: Container[int]) -> None:
        self._decode, self._unknown = tokenizer.decode, unknown
        # Decoded without those before it, a token may lose its space.
        self._before, self._before_text, self._held = list(prompt), self._decode(prompt), list[int]()

    def step(self, token: int) -> str:
        if token not in self._unknown:  # a model's vocabulary may be padded beyond its tokenizer's
            self._held.append(token)
        if not (text := self.rest()) or text.endswith("\ufffd"):
            return ""
        self._before, self._before_text, self._held = self._held, self._decode(self._held), []
        return text

    def rest(self) -> str:
        """What waits for the end of a character."""
        text = self._decode(self._before + self._held)
        return (
            text[len(self._before_text) :] if text.startswith(self._before_text) else self._decode(self._held)
        )


def _spelled(text: str, tokenizer: CompiledTokenizer) -> list[int]:
    """Character by character, or else byte by byte."""
    words = (
        [char]
        if char != text and tokenizer.token_to_id(char) is not None
        else [f"<0x{byte:02X}>" for byte in char.encode()]
        for char in text
    )
    return [n for word in itertools.chain(*words) if (n := tokenizer.token_to_id(word)) is not None]


def _any_of(texts: Collection[str]) -> str:
    """A pattern for the longest of them. It is a trie, since there may be thousands."""

    def branches(ends: Collection[str]) -> list[str]:
        groups = itertools.groupby(sorted(filter(None, ends)), key=lambda end: end[0])
        return [re.escape(char) + after({end[1:] for end in group}) for char, group in groups]

    def after(ends: Collection[str]) -> str:
        last = [""] if "" in ends else []
        return f"(?:{'|'.join(branches(ends) + last)})"

    return "|".join(branches(texts)) or "(?!)"
