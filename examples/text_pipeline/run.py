"""Text in, embeddings out: a tokenizer, MiniLM and pooling, as one ensemble.

    python examples/text_pipeline/run.py [SENTENCE ...]

It fetches MiniLM into models/, serves that folder, and prints how like the first sentence each one is.
After that, `dinfer serve examples/text_pipeline/models` serves it too.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import dinfer

MODELS = Path(__file__).with_name("models")
FILES = {"onnx/model.onnx": "minilm/1/model.onnx", "tokenizer.json": "tokenizer/1/tokenizer.json"}
SENTENCES = [
    "The cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The central bank has raised interest rates for the third time this year.",
]


def fetch() -> None:
    for name, place in FILES.items():
        (MODELS / place).parent.mkdir(exist_ok=True)
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), MODELS / place)


def main(sentences: list[str]) -> None:
    fetch()
    with dinfer.serve(MODELS) as server, dinfer.Client(server.address) as client:
        embeddings = client.infer("embed", {"text": np.array(sentences, object)[:, np.newaxis]})["embedding"]
    for sentence, similarity in zip(sentences, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:7.4f}  {sentence}")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
