"""Serves a sentence encoder in three stages on an embedded Ray, and checks it against unsplit onnxruntime."""

import itertools
import os
import statistics
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer

import dinfer
from dinfer.cli import console
from dinfer.cli.views.plans import print_plan
from dinfer.cli.views.status import print_status
from dinfer.compiler.planner.explain import explain
from dinfer.ir.dialects.hub import download

REPOSITORY = "hf://Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is sleeping on the sofa.",
    "A kitten naps on the couch.",
    "The central bank raised interest rates.",
    "Interest on loans is going up.",
]
Tokenize = Callable[[str], list[int]]


def minilm() -> tuple[Path, Tokenize]:
    model = download(f"{REPOSITORY}/onnx/model.onnx")
    tokenizer = Tokenizer.from_file(str(download(f"{REPOSITORY}/tokenizer.json"))).compile()

    def tokenize(text: str) -> list[int]:
        encoding = tokenizer.encode(text)
        return list(itertools.compress(encoding.ids, encoding.attention_mask))

    return model, tokenize


def untrained_encoder(folder: Path, words: int = 4096, width: int = 128) -> tuple[Path, Tokenize]:
    rng = np.random.default_rng(0)
    weights = {"embeddings": rng.normal(size=(words, width))}
    nodes = [helper.make_node("Gather", ["embeddings", "input_ids"], ["x0"])]
    for block in range(6):
        weights[f"w{block}"] = rng.normal(size=(width, width)) / width**0.5
        nodes.append(helper.make_node("MatMul", [f"x{block}", f"w{block}"], [f"product{block}"]))
        nodes.append(helper.make_node("Tanh", [f"product{block}"], [f"x{block + 1}"]))
    graph = helper.make_graph(
        nodes,
        "encoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "length"])],
        [helper.make_tensor_value_info("x6", TensorProto.FLOAT, ["batch", "length", width])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
    )
    path = folder / "encoder.onnx"
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path, lambda text: [zlib.crc32(word.encode()) % words for word in text.lower().strip(".").split()]


def median_ms(run: Callable[[], object]) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def demonstrate(path: Path, tokenize: Tokenize) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    unsplit = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    requests = []
    for sentence in SENTENCES:
        ids = np.array([tokenize(sentence)], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        requests.append({tensor.name: known[tensor.name] for tensor in unsplit.get_inputs()})

    with console.showing_progress():
        server = dinfer.serve(path, name="encoder", stages=3, replicas=1, threads=1, ray="local")
    with server, dinfer.Client(server.address) as client:
        print("\nPlan\n")
        print_plan(explain(server.plans["encoder"]))
        print(f"\nWorkers, behind the gateway at {server.address}\n")
        print_status(client.status())
        answers = [next(iter(client.infer("encoder", request).values())) for request in requests]
        served_ms = median_ms(lambda: client.infer("encoder", requests[0]))

    vectors = np.array([answer[0].mean(axis=0) for answer in answers])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    print("\nSentence similarities (cosine)\n")
    rows = enumerate(zip(SENTENCES, vectors @ vectors.T, strict=True), start=1)
    console.print_table(
        ("Sentence", *map(str, range(1, len(SENTENCES) + 1))),
        ((f"{number}. {text}", *(f"{value:5.2f}" for value in row)) for number, (text, row) in rows),
    )
    unsplit_ms = median_ms(lambda: unsplit.run(None, requests[0]))
    print(
        f"\nLatency (median, one thread): {served_ms:.1f} ms by gRPC, {unsplit_ms:.1f} ms unsplit in process"
    )
    difference = max(
        np.abs(got - unsplit.run(None, r)[0]).max() for got, r in zip(answers, requests, strict=True)
    )
    print(f"Largest difference from unsplit onnxruntime: {difference:.1e}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        try:
            print(f"Getting {REPOSITORY}", flush=True)
            model = minilm()
        except dinfer.Error as error:
            print(f"{error}\nWith no access to the hub, this serves a small untrained model instead.")
            print("Its similarities show only which words the sentences share.", flush=True)
            model = untrained_encoder(Path(folder))
        demonstrate(*model)


if __name__ == "__main__":
    main()
