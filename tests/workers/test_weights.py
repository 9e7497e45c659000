"""Which weights a worker keeps once no model uses them."""

import asyncio
import hashlib

from dinfer_workers import weights
from dinfer_workers.weights import WeightStore


def send(store, number, size=5000):
    data = number.to_bytes(size)
    digest = hashlib.sha256(data).hexdigest()
    asyncio.run(store.receive({digest: size}, lambda: asyncio.sleep(0, data)))
    return digest


def test_those_of_fifty_models_are_kept():
    store = WeightStore()
    digests = [send(store, number) for number in range(50)]
    assert [int.from_bytes(store.find(digest).view()) for digest in digests] == list(range(50))


def test_the_least_recently_wanted_go_first_and_those_in_use_never(monkeypatch):
    monkeypatch.setattr(weights, "_BYTES_KEPT", 10_000)
    store = WeightStore()
    in_use = store.find(first := send(store, 1))
    wanted, unwanted = send(store, 2), send(store, 3)
    store.find(wanted)
    send(store, 4)
    too_large = send(store, 5, size=20_000)
    assert [store.find(each) is not None for each in (unwanted, too_large, wanted)] == [False, False, True]
    assert store.find(first) is in_use
