"""SmolLM2 in int4, as onnxruntime-genai's builder exports it, with prompts and their right continuations."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BUILDER = Path(__file__).with_name("requirements-genai-builder.txt")
# Python's own manual has prose that is long enough.
_TOPICS = "execmodel assignment attribute-access calls comparisons customization import function".split()


def exported() -> Path:
    """The first call needs the network, and downloads torch."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dinfer-benchmarks")
    if not (folder := cache / "smollm2-int4").exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            uv = [Path(sys.executable).with_name("uv"), "run", "--isolated", "--no-project"]
            builder = ["--python", sys.executable, "--with-requirements", _BUILDER]
            builder += ["python", "-m", "onnxruntime_genai.models.builder", "-m", SOURCE, "-o", "export"]
            options = "-p int4 -e cpu --extra_options hf_token=false".split()
            subprocess.run([*uv, *builder, *options], cwd=scratch, stdout=sys.stderr, check=True)
            Path(scratch, "export").rename(folder)
    return folder


class Prompt(NamedTuple):
    tokens: list[int]
    text: str


class LanguageModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._config = json.loads((folder / "genai_config.json").read_text())["model"]
        self.file = folder / self._config["decoder"]["filename"]
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

    def prompts(self, length: int) -> list[Prompt]:
        texts = (" ".join(topics[name].replace("*", "").split()) for name in _TOPICS)
        starts = (list(self._tokenizer.encode(text).ids)[:length] for text in texts)
        return [Prompt(tokens, self.text_of(tokens)) for tokens in starts]

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    def greedy(self, prompt: Prompt, count: int) -> list[int]:
        """By a plain onnxruntime loop, which takes the prompt whole and passes the cache back in."""
        session, decoder = onnxruntime.InferenceSession(self.file), self._config["decoder"]
        empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
        pasts = [each.name for each in session.get_inputs() if each.name.startswith("past_key_values")]
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in pasts)]
        cache, new, chosen = [empty] * len(pasts), prompt.tokens, []
        while len(chosen) < count:
            mask = np.ones((1, len(prompt.tokens) + len(chosen)), np.int64)
            inputs = {"input_ids": np.array([new]), "attention_mask": mask}
            logits, *cache = session.run(outputs, inputs | dict(zip(pasts, cache, strict=True)))
            if np.isin(token := int(logits[0, -1].argmax()), self._config["eos_token_id"]):
                break
            chosen += (new := [token])
        return chosen

    def first_difference(self, tokens: Sequence[int], text: str) -> int | None:
        """The place of the first token that the text does not have."""
        if text == self.text_of(tokens):
            return None
        starts = (self.text_of(tokens[:count]).rstrip("\ufffd") for count in range(1, len(tokens) + 1))
        return next((place for place, start in enumerate(starts) if not text.startswith(start)), len(tokens))
