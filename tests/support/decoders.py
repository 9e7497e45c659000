"""Tiny language models with random weights, laid out as their exporters do, and a plain loop to judge by."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

KINDS = ("genai", "optimum", "merged")
HEADS, KV_HEADS, HEAD = 4, 2, 16
HIDDEN = HEADS * HEAD
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
"""Their ids are their places. A greedy choice is never one of them."""
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + eos_token + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_MERGES = [(first, second) for first in "Ġthso" for second in "aeinr"] + [("Ġ", "t"), ("Ġt", "he")]
VOCABULARY = len(SPECIAL_TOKENS) + 256 + len(_MERGES)


def export(
    folder: Path,
    kind: str = "genai",
    *,
    blocks: int = 6,
    context: int = 256,
    end_tokens: Sequence[int] = (2,),
    seed: int = 0,
    dtype: type = np.float32,
    inner: int = 128,
    dynamic_quantization: bool = False,
) -> Path:
    """Writes model.onnx and the files that belong beside it, and gives the folder.

    To have a text end by itself, name a token that `greedy` gives among `end_tokens`. `inner` is the width of
    each block's feed-forward layers, which hold most of the weights.
    """
    folder.mkdir(parents=True, exist_ok=True)
    writer = (_Genai if kind == "genai" else _Optimum)(blocks, context, seed, dtype, inner)
    writer.dynamic_quantization = dynamic_quantization
    graph = _merged(writer) if kind == "merged" else writer.graph()
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "model.onnx")

    names = {"bos_token": SPECIAL_TOKENS[1], "eos_token": SPECIAL_TOKENS[2]}
    files = {"tokenizer.json": _tokenizer(), "tokenizer_config.json": names}
    if kind == "genai":
        decoder = {"filename": "model.onnx", "head_size": HEAD, "num_attention_heads": HEADS}
        model = {"context_length": context, "eos_token_id": list(end_tokens), "decoder": decoder}
        files["genai_config.json"] = {"model": model}
    else:
        sizes = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        files["config.json"] = {**sizes, "max_position_embeddings": context}
        files["generation_config.json"] = {"eos_token_id": list(end_tokens)}
    if kind == "merged":  # as in the years when those were made
        names["chat_template"] = CHAT_TEMPLATE
    else:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def greedy(folder: Path, prompt_tokens: Sequence[int], n: int) -> list[int]:
    """The next `n` tokens by onnxruntime alone, with the cache carried by hand. No token ends it early."""
    model = folder / "model.onnx"
    session = _session(model, model.stat().st_ctime_ns)
    inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
    cache = {
        each.name: np.zeros((1, KV_HEADS, 0, HEAD), np.float16 if "16" in each.type else np.float32)
        for each in inputs
        if each.name.startswith("past")
    }
    tokens, done = list(prompt_tokens), 0
    for _ in range(n):
        known = cache | {
            "input_ids": np.array([tokens[done:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(done, len(tokens))[None],
            "use_cache_branch": np.array([done > 0]),
        }
        results = dict(zip(outputs, session.run(None, {x.name: known[x.name] for x in inputs}), strict=True))
        cache = {name: results[name.replace("past_key_values", "present")] for name in cache}
        done = len(tokens)
        tokens.append(int(results["logits"][0, -1].argmax()))
    return tokens[len(prompt_tokens) :]


@cache
def _session(model: Path, _changed: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _tokenizer() -> dict:
    """Byte-level BPE, as GPT-2's."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    words = [*SPECIAL_TOKENS, *alphabet, *map("".join, _MERGES)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": word, **flags} for n, word in enumerate(SPECIAL_TOKENS)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {word: n for n, word in enumerate(words)}, "merges": _MERGES},
    }


class _Writer:
    dynamic_quantization = False

    def __init__(self, blocks: int, context: int, seed: int, dtype: type, inner: int) -> None:
        self.blocks, self.context, self.seed, self.dtype, self.inner = blocks, context, seed, dtype, inner
        self.element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.frequencies = 100.0 ** -np.linspace(0, 1, HEAD // 2, endpoint=False)

    def graph(self, has_past: bool = True) -> onnx.GraphProto:
        self.nodes, self.weights, self.has_past, self.scope = [], [], has_past, "/model"
        self.random = np.random.default_rng(self.seed)
        self.write()
        inputs = [self.info(name, TensorProto.INT64, "batch_size", size) for name, size in self.INPUTS]
        outputs = [self.info("logits", self.element, "batch_size", "sequence_length", VOCABULARY)]
        for name in (f"{block}.{half}" for block in range(self.blocks) for half in ("key", "value")):
            for side, prefix, columns in (inputs, "past_key_values", "past"), (outputs, "present", "total"):
                shape = "batch_size", KV_HEADS, f"{columns}_sequence_length", self.HEAD_SIZE
                side.append(self.info(f"{prefix}.{name}", self.element, *shape))
        return helper.make_graph(self.nodes, "decoder", inputs, outputs, self.weights)

    def info(self, name: str, element: int, *shape: object) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, element, shape)

    def op(self, op: str, *inputs: object, out: Sequence[str] = (), **attributes: object) -> str:
        """An operand that is not a name becomes a constant."""
        domain, _, op = op.rpartition(":")
        name = f"{self.scope}/{op}_{len(self.nodes)}"
        operands, out = [x if isinstance(x, str) else self.constant(x) for x in inputs], out or [name]
        self.nodes.append(helper.make_node(op, operands, out, name, domain=domain, **attributes))
        return out[0]

    def constant(self, value: object) -> str:
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        prefix = "weight" if array.size >= HIDDEN else "constant"
        name = f"{prefix}_{sum(each.name.startswith(prefix) for each in self.weights)}"
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def embed(self, tokens: str = "input_ids") -> str:
        return self.op("Gather", self.random.normal(size=(VOCABULARY, HIDDEN)), tokens)

    def gain(self) -> np.ndarray:
        return self.random.uniform(0.8, 1.2, HIDDEN)

    def feed_forward(self, x: str) -> str:
        gate, up = self.product(x, HIDDEN, self.inner), self.product(x, HIDDEN, self.inner)
        gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.product(gated, self.inner, HIDDEN)

    def column_scales(self, depth: int, width: int) -> np.ndarray:
        scales = np.full(width, 1.2 / np.sqrt(depth))
        scales[: len(SPECIAL_TOKENS) * (width == VOCABULARY)] = 0
        return scales


class _Genai(_Writer):
    INPUTS = (("input_ids", "sequence_length"), ("attention_mask", "total_sequence_length"))
    HEAD_SIZE = "kv_cache_dim"

    def write(self) -> None:
        last = self.op("Sub", self.op("ReduceSum", "attention_mask", [1], keepdims=0), [1])
        total = self.op("Gather", self.op("Shape", "attention_mask"), 1)
        lengths = [self.op("Cast", each, to=TensorProto.INT32) for each in (last, total)]
        angles = np.outer(np.arange(self.context), self.frequencies)
        tables = self.constant(np.cos(angles)), self.constant(np.sin(angles))
        residual = self.embed()
        x = self.op("SimplifiedLayerNormalization", residual, self.gain(), axis=-1, epsilon=1e-5)
        for block in range(self.blocks):
            self.scope = f"/model/layers.{block}"
            packed = self.product(x, HIDDEN, HIDDEN + 2 * KV_HEADS * HEAD)
            past = [f"past_key_values.{block}.{half}" for half in ("key", "value")]
            x = self.op(
                "com.microsoft:GroupQueryAttention",
                *(packed, "", "", *past, *lengths, *tables),
                out=[f"{self.scope}/attention", f"present.{block}.key", f"present.{block}.value"],
                num_heads=HEADS,
                kv_num_heads=KV_HEADS,
                do_rotary=1,
            )
            x, residual = self.add_and_norm(residual, self.product(x, HIDDEN, HIDDEN))
            x, residual = self.add_and_norm(residual, self.feed_forward(x))
        self.scope = "/lm_head"
        self.product(x, HIDDEN, VOCABULARY, ["logits"])

    def add_and_norm(self, residual: str, x: str) -> tuple[str, str]:
        out = [f"{x}/normed", "", "", f"{x}/sum"]
        self.op(
            "com.microsoft:SkipSimplifiedLayerNormalization", residual, x, self.gain(), out=out, epsilon=1e-5
        )
        return out[0], out[3]

    def product(self, x: str, depth: int, width: int, out: Sequence[str] = ()) -> str:
        low, high = self.random.integers(1, 16, (2, width, depth // 32, 16), np.uint8)
        scales = np.repeat(self.column_scales(depth, width) / 4.3, depth // 32)
        sizes = {"K": depth, "N": width, "bits": 4, "block_size": 32}
        return self.op("com.microsoft:MatMulNBits", x, low | high << 4, scales, out=out, **sizes)


class _Optimum(_Writer):
    INPUTS = (*_Genai.INPUTS, ("position_ids", "sequence_length"))
    HEAD_SIZE = HEAD

    def write(self) -> None:
        op = self.op
        length = op("Unsqueeze", op("Gather", op("Shape", "input_ids"), 1), [0])
        x = self.embed(op("Reshape", "input_ids", op("Concat", [-1], length, axis=0)))
        new = op("Gather", op("Shape", x), 1)
        past = op("Gather", op("Shape", "past_key_values.0.key" if self.has_past else [[[]]]), 2)
        total = op("Add", past, new)
        causal = op(
            "LessOrEqual", op("Range", 0, total, 1), op("Unsqueeze", op("Range", past, total, 1), [1])
        )
        present = op("Unsqueeze", op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
        mask = op("Where", op("And", causal, present), 0.0, -3e4)
        places = op("Unsqueeze", op("Cast", "position_ids", to=self.element), [1, 3])
        angles = op("Mul", places, np.tile(self.frequencies, 2))
        tables = op("Cos", angles), op("Sin", angles)
        for block in range(self.blocks):
            self.scope = f"/model/layers.{block}"
            x = op("Add", x, self.attend(self.norm(x), block, mask, tables))
            x = op("Add", x, self.feed_forward(self.norm(x)))
        self.scope = "/lm_head"
        op("Cast", self.product(self.norm(x), HIDDEN, VOCABULARY), out=["logits"], to=self.element)

    def attend(self, x: str, block: int, mask: str, tables: tuple[str, str]) -> str:
        op, sizes = self.op, self.op("Shape", x, end=2)

        def heads(count: int) -> str:
            split = op(
                "Reshape", self.product(x, HIDDEN, count * HEAD), op("Concat", sizes, [count, HEAD], axis=0)
            )
            return op("Transpose", split, perm=[0, 2, 1, 3])

        def rotated(y: str) -> str:
            first, second = (op("Slice", y, [start], [start + HEAD // 2], [3]) for start in (0, HEAD // 2))
            turned = op("Concat", op("Neg", second), first, axis=3)
            return op("Add", op("Mul", y, tables[0]), op("Mul", turned, tables[1]))

        def cached(half: str, y: str) -> str:
            past = [f"past_key_values.{block}.{half}"] * self.has_past
            whole = op("Concat", *past, y, out=[f"present.{block}.{half}"], axis=2)
            return op("Gather", whole, np.arange(HEADS) * KV_HEADS // HEADS, axis=1)

        query, key = rotated(heads(HEADS)), cached("key", rotated(heads(KV_HEADS)))
        value = cached("value", heads(KV_HEADS))
        scores = op("Mul", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2])), HEAD**-0.5)
        mixed = op("MatMul", op("Softmax", op("Add", scores, mask), axis=-1), value)
        joined = op(
            "Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), op("Concat", sizes, [HIDDEN], axis=0)
        )
        return self.product(joined, HIDDEN, HIDDEN)

    def norm(self, x: str) -> str:
        op = self.op
        mean = op("ReduceMean", op("Pow", x, 2.0), axes=[-1])
        return op("Mul", op("Div", x, op("Sqrt", op("Add", mean, 1e-5))), self.gain())

    def product(self, x: str, depth: int, width: int) -> str:
        weight = self.random.normal(size=(depth, width)) * self.column_scales(depth, width)
        if not self.dynamic_quantization:
            return self.op("MatMul", x, weight)
        step, parts = np.abs(weight).max() / 63, [f"{x}/{len(self.nodes)}/{n}" for n in range(3)]
        self.op("DynamicQuantizeLinear", x, out=parts)
        sums = self.op("MatMulInteger", parts[0], np.round(weight / step).astype(np.int8), parts[2])
        return self.op("Mul", self.op("Cast", sums, to=self.element), self.op("Mul", parts[1], step))


def _merged(writer: _Writer) -> onnx.GraphProto:
    """One If, between a graph for the first step and one for the others. They share the large weights."""
    whole, branches = writer.graph(), {}
    shared = [weight for weight in whole.initializer if weight.name.startswith("weight")]
    for key, graph in ("then_branch", whole), ("else_branch", writer.graph(has_past=False)):
        own = [weight for weight in graph.initializer if not weight.name.startswith("weight")]
        branches[key] = helper.make_graph(graph.node, key, [], graph.output, own)
    node = helper.make_node("If", ["use_cache_branch"], [x.name for x in whole.output], "if", **branches)
    inputs = [*whole.input, writer.info("use_cache_branch", TensorProto.BOOL, 1)]
    return helper.make_graph([node], "merged", inputs, whole.output, shared)
