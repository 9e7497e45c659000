"""Random numbers. With a seed they are the ones that LiteRT draws, run after run of one workload."""

import math
import secrets
import threading

import numpy as np

from dinfer.ir.graph import Array
from dinfer_workers.backends.reference.kernel import Kernel, Site
from dinfer_workers.backends.reference.tflite_kernels import kernel
from dinfer_workers.backends.reference.tflite_kernels.common.indices import sizes_of
from dinfer_workers.backends.reference.tflite_kernels.common.operands import (
    FLOAT,
    INDEX,
    dtype_of,
    require_rank,
)

_WORD = 0xFFFF_FFFF


class _Philox:
    """Philox 4x32 with ten rounds (Salmon et al., 2011): each count gives a block of four 32-bit words."""

    def __init__(self, site: Site) -> None:
        seeds = site.options.get("seed", 0), site.options.get("seed2", 0)
        # LiteRT keeps only the low half of each seed, with its sign.
        self._key, self._stream = (
            int(np.int64(seed).astype(np.int32)) if any(seeds) else secrets.randbits(64) for seed in seeds
        )
        self._count = 0
        self._lock = threading.Lock()

    def words(self, count: int, blocks_to_skip: int | None = None) -> Array:
        """The next draw starts after these words' blocks, or `blocks_to_skip` after the first of them."""
        blocks = -(-count // 4)
        with self._lock:
            counts = np.arange(self._count, self._count + blocks, dtype=np.uint64)
            self._count += blocks if blocks_to_skip is None else blocks_to_skip
        a, b = counts & _WORD, counts >> 32
        c, d = np.full_like(a, self._stream & _WORD), np.full_like(a, self._stream >> 32 & _WORD)
        for turn in range(10):
            low_key = self._key + turn * 0x9E3779B9 & _WORD
            high_key = (self._key >> 32) + turn * 0xBB67AE85 & _WORD
            first, second = a * 0xD2511F53, c * 0xCD9E8D57
            a, b, c, d = second >> 32 ^ b ^ low_key, second & _WORD, first >> 32 ^ d ^ high_key, first & _WORD
        return np.stack([a, b, c, d], axis=1).reshape(-1)[:count]


def _fractions(words: Array, bits: int) -> Array:
    """Uniform in [0, 1), from the low bits."""
    return np.asarray((words & 2**bits - 1) / 2**bits)


@kernel("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", inputs=1)
def random_floats(site: Site) -> Kernel:
    """float32."""
    dtype_of(site.input(0), among=("int32",))
    dtype_of(site.output, among=FLOAT)
    generator, is_normal = _Philox(site), site.layer.op_type == "RANDOM_STANDARD_NORMAL"

    def run(shape: Array) -> Array:
        count = math.prod(sizes_of(shape))
        values = _fractions(generator.words(count + count % 2), bits=23)
        if is_normal:  # Box and Muller's transform
            radii, angles = np.sqrt(-2 * np.log(np.maximum(values[::2], 1e-7))), 2 * np.pi * values[1::2]
            values = np.stack([radii * np.sin(angles), radii * np.cos(angles)], axis=1).reshape(-1)
        return values[:count].reshape(shape.tolist())

    return run


@kernel("MULTINOMIAL", inputs=2)
def multinomial(site: Site) -> Kernel:
    dtype_of(site.input(0), among=FLOAT)
    dtype_of(site.input(1), among=("int32",))
    dtype_of(site.output, among=INDEX)
    require_rank(2, site.input(0))
    generator = _Philox(site)

    def run(logits: Array, count: Array) -> Array:
        batch, samples = sizes_of((logits.shape[0], count.item()))
        words = generator.words(2 * batch * samples, blocks_to_skip=batch * (samples + -samples % 4) * 512)
        draws = _fractions(words[::2] << 32 | words[1::2], bits=52).reshape(batch, samples)
        logits = np.where(np.isfinite(logits), logits, -np.inf).astype(np.float64)
        totals = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
        rows = zip(totals, draws * totals[:, -1:], strict=True)
        return np.reshape([np.searchsorted(row, drawn, side="right") for row, drawn in rows], draws.shape)

    return run
