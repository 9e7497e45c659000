"""Tiny language models in a repository, the official client for them, and the text that they must give."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from tokenizers import Tokenizer

from tests.support.decoders import export, greedy

# The client warns that OpenAI has deprecated /v1/completions.
OLD_ROUTE = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def add_decoder(repository, name, kind="genai", version=1, options=None, **sizes):
    """Gives the export's folder."""
    folder = export(repository / name / str(version), kind, **sizes)
    (repository / name / "dinfer.yaml").write_text(json.dumps({"generate": True, **(options or {})}))
    return folder


class Judge:
    """A plain onnxruntime loop between the tokenizer's own encoding and decoding."""

    def __init__(self, folder):
        self._folder = folder
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

    def encode(self, text):
        return list(self._tokenizer.encode(text).ids)

    def text(self, prompt, count):
        return self._tokenizer.decode(greedy(self._folder, self.encode(prompt), count))


def official_client(http_address, token="unused"):
    return openai.OpenAI(base_url=f"http://{http_address}/v1", api_key=token, max_retries=0, timeout=90)


def open_stream(client, model, prompt, count, temperature=0, **sampling):
    return client.completions.create(
        model=model, prompt=prompt, max_tokens=count, temperature=temperature, stream=True, **sampling
    )


def text_of(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks)


def at_once(client, requests):
    """The texts of streams that run together. Each request has the arguments of `open_stream`."""
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: text_of(open_stream(client, **request)), requests))


def streams_of(client, model):
    """From a dinfer.Client."""
    return next(each["generation"] for each in client.status()["models"] if each["name"] == model)
