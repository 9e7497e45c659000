"""Workers: as Ray actors, and standing alone."""

import asyncio
import itertools
import json
import queue
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np
import onnxruntime
import psutil
import pytest

import dinfer
from dinfer.runtime.wire import rpc
from dinfer.runtime.wire.generated import link_pb2 as link
from dinfer.runtime.wire.generated import workload_pb2 as pb
from dinfer.runtime.wire.tokens import user_token
from dinfer.runtime.wiring import wire
from dinfer.serving.coordinator.worker_client import WorkerClient
from tests.support.engines import assert_close
from tests.support.models import floats, onnx_file
from tests.support.processes import links_among, run, running, wait_until, wait_until_idle

CHAIN = "(float[n] x) => (float[n] y) { a = Neg(x) b = Add(a, a) c = Abs(b) y = Add(c, x) }"
PRODUCT = "(float[1, 512] x) => (float[1, 512] y) { y = MatMul(x, w) }"


def answer(x):
    return 2 * np.abs(x) + x


@pytest.fixture(scope="module")
def board():
    """A worker that shares no memory with the rest, as on another machine."""
    with running(
        "worker",
        "-c",
        "npu=mock",
        "-O",
        "npu.ops=Add,MatMul",
        "--listen",
        "127.0.0.1:0",
        env={"DINFER_SHARED_MEMORY": ""},
    ) as worker:
        yield worker


@pytest.fixture
def stub(board):
    with grpc.insecure_channel(board.address) as channel:
        yield rpc.Stub(channel, rpc.WORKLOAD_SERVICE)


def test_tensors_go_inline_by_shared_memory_and_by_stream(ray_address, board, stub, tmp_path):
    text = CHAIN.replace("y = Add(c, x)", "d = Relu(c) y = Add(d, x)")
    with (
        dinfer.serve(
            onnx_file(tmp_path, text), remote=[board.address], stages=5, replicas=1, keep_slivers=True
        ) as server,
        dinfer.Client(server.address) as client,
    ):
        for size in (4, 100_000, 4 << 20):
            np.testing.assert_array_equal(
                client.infer("model", {"x": floats(size)})["y"], answer(floats(size))
            )
        wait_until_idle(client)
        workers = client.status()["workers"]
        ways = [{way for way, count in worker["handles_sent"].items() if count} for worker in workers]
        assert [worker["pid"] for worker in workers if worker["backend"] == "npu"] == [board.pid]
        assert {"inline", "shared_memory"} in ways  # from Abs to Relu, both on Ray
        assert ways.count({"inline", "stream"}) == len(workers) - 1  # to the board, and from it
    assert not stub.Describe(None, metadata=rpc.bearer(user_token())).partitions


def test_a_standalone_worker_imports_no_ray_and_takes_part_in_plans(board, tmp_path):
    assert not [mapped.path for mapped in psutil.Process(board.pid).memory_maps() if "/ray/" in mapped.path]
    plan = json.loads(
        run("plan", onnx_file(tmp_path, CHAIN), "--remote", board.address, "--keep-slivers", "--json").stdout
    )
    assert [partition["backend"] for partition in plan["partitions"]] == ["onnxruntime", "npu"] * 2


def test_the_same_weights_are_not_sent_twice(board, tmp_path):
    client = WorkerClient(board.address, user_token(), standalone=True)
    before = client.info.weight_bytes_received
    with dinfer.load(onnx_file(tmp_path, PRODUCT, w=floats(512, 512))) as model:
        for _ in range(2):
            client.load(wire(model.plan, "product")[1][0], threads=1)
    info = client.describe()
    client.close()
    assert (len(info.partitions), info.weight_bytes_received - before) == (2, 512 * 512 * 4)


def test_weights_that_their_source_cannot_give_come_from_the_coordinator(board, tmp_path):
    client = WorkerClient(board.address, user_token(), standalone=True)
    for number, source in enumerate([board.address, "127.0.0.1:1"]):  # one lacks them, and one is not there
        before = client.describe().weight_bytes_received
        with dinfer.load(onnx_file(tmp_path, PRODUCT, w=floats(512, 512) + 1 + number)) as model:
            client.load(wire(model.plan, "product")[1][0], threads=1, source=source)
        info = client.describe()
        assert (info.weight_bytes_received - before, info.weight_bytes_fetched) == (512 * 512 * 4, 0)
    client.close()


def test_many_replicas_share_weights_and_few_links_and_answer_with_none(ray_address, tmp_path):
    text = "(float[n, 512] x) => (float[n, 512] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    path = onnx_file(tmp_path, text, a=floats(512, 512), b=floats(512, 512)[::-1] / 2)
    judge = onnxruntime.InferenceSession(path)

    def check(client):
        inputs = [{"x": floats(rows, 512)} for rows in (1, 20, 300) * 8]
        with ThreadPoolExecutor(8) as pool:
            for each, found in zip(inputs, pool.map(partial(client.infer, "model"), inputs), strict=True):
                assert_close(found, judge.run(None, each))

    with dinfer.serve(path, stages=2, replicas=4) as server, dinfer.Client(server.address) as client:
        check(client)
        workers = list(server._deployment._processes.clients.values())
        infos = client.status()["workers"]
        assert [info["weight_bytes_received"] >> 20 for info in infos] == [1] * 8
        assert sum(info["weight_bytes_fetched"] >> 20 for info in infos) >= 4  # all but two of each stage
        wait_until(lambda: links_among(client.status()["workers"]) == [3] * 8)
        for worker in workers:
            worker.forget(other.address for other in workers)
        wait_until(lambda: links_among(client.status()["workers"]) == [0] * 8)
        check(client)
        wait_until_idle(client)


def test_a_payload_shorter_than_its_shape_is_refused_and_the_worker_lives(board, stub, tmp_path):
    client = WorkerClient(board.address, user_token(), standalone=True)
    with dinfer.load(onnx_file(tmp_path, "(float[n] x) => (float[n] y) { y = Add(x, x) }")) as model:
        wiring, (spec,) = wire(model.plan, "double")
    client.load(spec, threads=1)
    frames = queue.SimpleQueue()
    frames.put(link.Frame(hello="test"))
    replies = stub.Execute(iter(frames.get, None), metadata=rpc.bearer(user_token()), timeout=60)
    assert next(replies).hello == client.info.id
    numbers = itertools.count()

    def execute(shape, **place):
        frames.put(
            link.Frame(
                id={"driver": "test", "number": next(numbers)},
                execute={"plan_id": wiring.plan_id, "route": [client.info.id], "outputs": ["y"]},
                payload={"tensors": [{"name": "x", "dtype": "float32", "shape": shape, **place}]},
            )
        )
        chunks = []
        while (reply := next(replies)).HasField("chunk"):
            chunks.append(reply.chunk.data)
        return reply, b"".join(chunks)

    assert "expected 12 bytes" in execute([3], inline=bytes(8))[0].failure.text
    assert "stale" in execute([3], stream=9)[0].failure.text
    small, _ = execute([2], inline=np.float32([1, 2]).tobytes())
    assert small.payload.tensors[0].inline == np.float32([2, 4]).tobytes()
    large, data = execute([1 << 19], inline=floats(1 << 19).tobytes())
    assert (large.payload.tensors[0].HasField("stream"), data) == (True, (2 * floats(1 << 19)).tobytes())
    assert client.describe().live_handles == 0
    frames.put(None)
    client.close()


@pytest.fixture(scope="module")
def slow_server(ray_address, tmp_path_factory):
    """A quick stage, then one that takes 100 ms, with two replicas each."""
    options = {"quick.ops": "Neg", "slow.ops": "all", "slow.layer_ms": 100 / 3}
    path = onnx_file(tmp_path_factory.mktemp("model"), CHAIN)
    with dinfer.serve(
        path, backends="quick=mock,slow=mock", options=options, replicas=2, keep_slivers=True
    ) as server:
        yield server


@pytest.mark.parametrize("metadata", [(), rpc.bearer("wrong")])
def test_worker_ports_take_no_call_without_the_token(slow_server, board, metadata):
    with dinfer.Client(slow_server.address) as client:
        addresses = [board.address, client.status()["workers"][0]["address"]]
    for address in addresses:
        with grpc.insecure_channel(address) as channel:
            for method in pb.DESCRIPTOR.services_by_name["WorkloadService"].methods:
                call = channel.stream_stream(f"/{rpc.WORKLOAD_SERVICE}/{method.name}")
                with pytest.raises(grpc.RpcError) as raised:
                    next(call(iter([b""]), metadata=metadata, timeout=20))
                assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_wrong_token_is_a_clear_error(board, tmp_path):
    refused = run(
        "plan", onnx_file(tmp_path, CHAIN), "--remote", board.address, env={"DINFER_CONTROL_TOKEN": "other"}
    )
    assert (refused.returncode, "refused the token" in refused.stderr) == (1, True)


def test_requests_are_pipelined_and_abandoned_ones_stop(slow_server):
    async def sent_by_first_stage(client):
        workers = (await client.status())["workers"]
        return sum(sum(worker["handles_sent"].values()) for worker in workers if worker["backend"] == "quick")

    async def use():
        async with dinfer.AsyncClient(slow_server.address) as client:
            calls = [
                asyncio.create_task(client.infer("model", {"x": floats(9999)}, timeout=600))
                for _ in range(600)
            ]
            done, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            np.testing.assert_array_equal(done.pop().result()["y"], answer(floats(9999)))
            async with asyncio.timeout(20):  # the quick stage gets through them all, not waiting for the slow
                while await sent_by_first_stage(client) < len(calls):
                    await asyncio.sleep(0.02)
            assert sum(call.done() for call in calls) < len(calls) / 2
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)

    asyncio.run(use())
    with dinfer.Client(slow_server.address) as client:
        wait_until_idle(client)  # sooner than running the rest would allow
        with pytest.raises(dinfer.Error) as raised:
            client.infer("model", {"x": floats(3)}, timeout=0.05)
        assert raised.value.code == "DEADLINE_EXCEEDED"
        wait_until_idle(client)


def test_a_wrong_option_on_a_worker_reaches_the_caller(ray_address, tmp_path):
    with pytest.raises(dinfer.Error, match=r"^The backend 'mock' has no option 'op'"):
        dinfer.serve(onnx_file(tmp_path, CHAIN), backends="mock", options={"mock.op": "all"})
