import ml_dtypes
import numpy as np
import pytest

import dinfer
from dinfer.transport import handles, shared_memory
from dinfer.transport.handles import HandleStore
from dinfer.transport.mailbox import Mailbox, MailSlot
from dinfer.transport.memcopy import MemCopyWorkload
from dinfer.wire.generated.workload_pb2 import TensorHandle

LARGE = np.arange(100_000, dtype=np.float32).reshape(100, 1000)


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.setenv("DINFER_SHARED_MEMORY", str(tmp_path))
    made = HandleStore(), HandleStore()
    yield made
    for store in made:
        store.close()
    assert not list(tmp_path.iterdir())


def export(stores, array, shares_memory=True):
    handle = TensorHandle()
    stores[0].export(array, handle, stores[1].owner, shares_memory)
    return TensorHandle.FromString(handle.SerializeToString())


def receive(stores, handle):
    return MemCopyWorkload(stores[1]).run("t", handle)


@pytest.mark.parametrize(
    ("array", "place"),
    [
        (np.array(3.5, np.float16), "inline"),
        (np.empty((2, 0, 3), np.int64), "inline"),
        (np.array([[b"a\0", b""]], object), "inline"),
        (LARGE, "segment"),
        (LARGE.T, "segment"),
        (LARGE > 5, "segment"),
        (LARGE.astype(ml_dtypes.bfloat16), "segment"),
        (LARGE.astype(np.complex64).repeat(8, axis=0), "segment"),
        (np.array([b"word"] * 9000, object), "segment"),
    ],
)
def test_a_tensor_arrives_unchanged(stores, array, place):
    handle = export(stores, array)
    assert handle.WhichOneof("place") == place
    np.testing.assert_array_equal(receive(stores, handle), array, strict=True)
    assert stores[0].live() == 0


def test_shared_memory_is_read_in_place_and_reused_only_when_every_view_is_gone(stores):
    first = export(stores, LARGE)
    view = receive(stores, first).reshape(-1)[5:]
    assert not view.flags.writeable
    assert export(stores, -LARGE).segment != first.segment
    assert view[0] == 5
    del view
    assert export(stores, LARGE).segment == first.segment
    with pytest.raises(dinfer.Error, match="stale: its lease has ended"):
        receive(stores, first)


@pytest.mark.parametrize("owner", ["0123abcd", "../etc", ""])
def test_a_handle_from_another_incarnation_is_refused(stores, owner):
    handle = export(stores, LARGE)
    handle.owner = owner
    with pytest.raises(dinfer.Error, match="stale"):
        receive(stores, handle)


@pytest.mark.parametrize(
    ("array", "change"),
    [
        (LARGE[0], {"shape": [2]}),
        (LARGE, {"shape": [2]}),
        (LARGE, {"length": 10**12}),
        (LARGE, {"dtype": "object_"}),
    ],
)
def test_a_handle_that_does_not_match_its_payload_is_refused(stores, array, change):
    handle = export(stores, array)
    handle.MergeFrom(TensorHandle(**change))
    with pytest.raises(dinfer.Error, match="The handle of 't' is invalid"):
        receive(stores, handle)


def test_an_overdue_lease_is_freed_without_harm_to_a_slow_reader(stores, monkeypatch):
    slow, lost = receive(stores, export(stores, LARGE)), export(stores, LARGE)
    streamed = export(stores, LARGE.repeat(4), shares_memory=False)
    assert (streamed.stream, stores[0].live()) == (True, 3)
    monkeypatch.setattr(handles, "LEASE_SECONDS", -1)
    stores[0].expire()
    assert stores[0].live() == 0
    export(stores, -LARGE)
    np.testing.assert_array_equal(slow, LARGE)
    for stale in (lambda: receive(stores, lost), lambda: stores[0].take(streamed)):
        with pytest.raises(dinfer.Error, match="stale"):
            stale()


def test_what_was_leased_to_a_lost_peer_is_freed_at_once(stores):
    export(stores, LARGE)
    stores[0].expire("another peer")
    assert stores[0].live() == 1
    stores[0].expire(stores[1].owner)
    assert stores[0].live() == 0


def test_with_no_room_in_shared_memory_tensors_go_by_grpc(stores, monkeypatch):
    monkeypatch.setattr(shared_memory, "MAX_SEGMENTS", 0)
    assert [export(stores, array).WhichOneof("place") for array in (LARGE, LARGE.repeat(4))] == [
        "inline",
        "stream",
    ]


def test_only_abandoned_folders_are_swept(stores, tmp_path):
    (tmp_path / "dinfer-0123abcd").mkdir()
    (tmp_path / "dinfer-notes").mkdir()
    shared_memory.remove_abandoned()
    assert {path.name for path in tmp_path.iterdir()} == {
        f"dinfer-{n}" for n in ("notes", *(s.owner for s in stores))
    }
    (tmp_path / "dinfer-notes").rmdir()


def test_a_full_mailbox_declines_and_loses_nothing():
    store = HandleStore()
    mailbox, slot = Mailbox(store.owner), MailSlot(store.owner)
    posted = [data for data in (b"%d" % number for number in range(5000)) if slot.post(data)]
    assert 0 < len(posted) < 5000
    assert list(iter(mailbox.take, b"")) == posted
    for resource in (slot, mailbox.socket, store):
        resource.close()
