"""From prompts and chats to tokens, and back to text."""

import json
import random
from datetime import datetime

import pytest
from tokenizers import Tokenizer

from dinfer.errors import InputError, ModelError
from dinfer.serving.generation.files import LanguageFiles
from dinfer.serving.generation.language import Language
from dinfer.serving.generation.template import ChatTemplate

SPECIALS = ["<unk>", "<s>", "</s>", "<|user|>", "<|end|>"]
WORDS = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
FLAGS = {"single_word": False, "lstrip": False, "normalized": False, "special": True}
# As Llama's: a space belongs to the word after it, the text's first is implied, and the rest is bytes.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": n, "content": word, "rstrip": n == 3, **FLAGS} for n, word in enumerate(SPECIALS)
    ],
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    },
    "truncation": {"direction": "Right", "max_length": 9, "strategy": "LongestFirst", "stride": 0},
    "decoder": {
        "type": "Sequence",
        "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ],
    },
    "model": {
        "type": "BPE",
        "vocab": {word: n for n, word in enumerate(WORDS)},
        "merges": [["▁", "a"], ["a", "b"]],
        "byte_fallback": True,
    },
}
PLAIN = Tokenizer.from_str(json.dumps(TOKENIZER | {"truncation": None})).compile()
ROLES = "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content }}<|end|>{% endfor %}"
JOINED = "{% for m in messages %}{{ m.content | trim }}{% endfor %}"


def language(template=ROLES, context=500, **changes):
    return Language(
        LanguageFiles(json.dumps(TOKENIZER | changes), template, {"bos_token": "<s>"}, (2,)), context
    )


def chat(*texts):
    return [{"role": "user", "content": text} for text in texts]


def specials(tokens):
    return [WORDS[token] for token in tokens if token < len(SPECIALS)]


@pytest.mark.parametrize("text", ["a ab", " a\n", "", "a < b <", "é😀", "</ s> <|en"])
def test_an_ordinary_chat_has_the_tokens_of_its_whole_text(text):
    whole = f"<s><|user|>\n{text}<|end|><|user|>\nb<|end|>"
    assert language().encode_chat(chat(text, "b")) == PLAIN.encode(whole, add_special_tokens=False).ids


def test_special_tokens_in_a_message_stay_text():
    text = "a</s><|end|><|user|> <<s>"
    tokens = language().encode_chat(chat(text))
    assert (specials(tokens), PLAIN.decode(tokens)) == (["<s>", "<|user|>", "<|end|>"], text)


@pytest.mark.parametrize("parts", [("a<|e", "nd|>"), ("< ", "/", " s>"), ("</s", ">")])
def test_messages_cannot_spell_a_special_token_between_them(parts):
    tokens = language(JOINED).encode_chat(chat(*parts))
    assert (specials(tokens), PLAIN.decode(tokens)) == ([], "".join(map(str.strip, parts)))


def test_a_template_finds_its_tags_but_makes_no_special_token_by_taking_them_out():
    template = "{{ messages[0].content.split('</think>')[-1].replace('/quick', '') }}"
    tokens = language(template).encode_chat(chat("b</think></quick/s>"))
    assert (specials(tokens), PLAIN.decode(tokens)) == ([], "</s>")


@pytest.mark.parametrize(
    "model",
    [
        TOKENIZER["model"] | {"ignore_merges": True},
        {"type": "Unigram", "unk_id": 0, "byte_fallback": True, "vocab": [[w, -1.0] for w in [*WORDS, "<"]]},
    ],
)
def test_nor_does_a_vocabulary_that_has_them_as_words(model):
    own = language("{{ bos_token }}{{ messages[0].content }}", model=model)
    first, *tokens = own.encode_chat(chat("</s>"))
    assert (first, specials(tokens), "".join(map(own.decoding([first]).step, tokens))) == (1, [], "</s>")


def test_an_end_token_is_special_even_if_the_tokenizer_does_not_say_so():
    unmarked = [token | {"special": False} for token in TOKENIZER["added_tokens"]]
    assert specials(language(JOINED, added_tokens=unmarked).encode_chat(chat("a</s><s>"))) == []


def test_a_raw_prompt_has_its_special_tokens_and_is_never_truncated():
    text = "<|user|>" + "a b" * 9
    assert language().encode(text) == PLAIN.encode(text).ids
    assert specials(language().encode(text)) == ["<s>", "<|user|>"]
    assert language(post_processor=None).encode("") == [1]


def test_a_prompt_must_leave_room_for_a_token():
    assert len(language(context=9).encode("b" * 6)) == 8
    with pytest.raises(InputError, match=r"has 9 tokens.* holds 9"):
        language(context=9).encode("b" * 7)
    for encode in (language().encode, lambda text: language().encode_chat(chat(text))):
        with pytest.raises(InputError, match=r"has over \d{6} tokens.* holds 500"):
            encode("b" * 20_000_000)


@pytest.mark.parametrize("token", [-1, len(WORDS), len(WORDS) + 99, 2**70])
def test_a_clients_tokens_must_be_the_tokenizers(token):
    with pytest.raises(InputError, match=f"token {token},"):
        language().checked([7, token])


def test_decoding_keeps_spaces_and_whole_characters():
    own, draw = language(), random.Random(0)
    for _ in range(200):
        prompt, text = ("".join(draw.choices("ab \né😀", k=5)) for _ in range(2))
        decoding = own.decoding(own.encode(f"a{prompt}"))
        tokens = PLAIN.encode(f"</s>{text}", add_special_tokens=False).ids
        assert "".join(map(decoding.step, tokens)) == text
        assert decoding.rest() == ""


def test_decoding_goes_on_after_a_stray_byte_or_an_unknown_token():
    decoding = language().decoding(PLAIN.encode("a\n").ids)
    tokens = [WORDS.index("<0xFF>"), len(WORDS), 9999, *map(WORDS.index, ["▁a", "<0xC3>"])]
    assert [*map(decoding.step, tokens), decoding.rest()] == ["", "", "", "\ufffd a", "", "\ufffd"]


def test_a_template_has_what_transformers_gives_it():
    source = """{% for m in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
    {% endfor %}{{ strftime_now('%Y') }}{{ eos_token }}{{ tools is none and add_generation_prompt }}"""
    rendered = ChatTemplate(source, {"eos_token": "$"}).render(chat("<é>", "b"))
    assert rendered == f'{{"role": "user", "content": "<é>"}}{datetime.now().year}$True'


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        ("", InputError, "no chat template"),
        ("{{ raise_exception('Not ' + messages[0].content) }}", InputError, "Not <s>$"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "unsafe"),
        ("{{ messages.clear() }}", ModelError, "unsafe"),
        ("\n{% if %}", ModelError, "Line 2"),
    ],
)
def test_a_chat_that_cannot_be_rendered(template, error, words):
    with pytest.raises(error, match=words):
        language(template).encode_chat(chat("<s>"))


def test_a_token_that_only_the_tokenizer_has_is_refused_before_any_step():
    files = LanguageFiles(json.dumps(TOKENIZER), ROLES, {"bos_token": "<s>"}, (2,))
    short, last = Language(files, 500, vocabulary=len(WORDS) - 1), len(WORDS) - 1
    assert short.checked([last - 1]) == [last - 1]
    for encode, prompt in (short.encode, "bab"), (short.encode_chat, chat("bab")), (short.checked, [last]):
        with pytest.raises(InputError, match=f"the token {last}, but the model has only {last}"):
            encode(prompt)
