"""Python models through a server: in a Ray actor's own process, and as a standalone worker's children."""

import json
import os
import queue
import signal
import sys
import textwrap
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import dinfer
from dinfer import timers
from dinfer.testing import RemoteFaults
from tests.support.processes import is_alive, running, wait_until
from tests.support.repositories import put

TENSORS = """
backend: "python"
input { name: "x" data_type: TYPE_INT32 dims: [-1] }
output { name: "y" data_type: TYPE_STRING dims: [1] }
"""

# A request's parameter `do` names a method, whose result is the answer, as JSON.
COMMON = """
import asyncio, ctypes, json, multiprocessing, os, sqlite3, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import triton_python_backend_utils as pb_utils

def response(value):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array([json.dumps(value)], object))])

def value_of(answer):
    if answer.has_error():
        return answer.error().message()
    return json.loads(pb_utils.get_output_tensor_by_name(answer, "y").as_numpy()[0])

def request_to(model, do, x):
    inputs = [pb_utils.Tensor("x", np.array(x, np.int32))]
    return pb_utils.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=["y"], parameters={"do": do}
    )

def parts_of(request):
    return json.loads(request.parameters())["do"], pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
"""

PLAIN = """
import helper
from . import helper as relative

def own_name():
    return helper.NAME

class TritonPythonModel:
    def initialize(self, args):
        self.args, self.kept = args, []
        self.database = sqlite3.connect(":memory:")
        family = pb_utils.MetricFamily("plain_rows", "Rows", pb_utils.MetricFamily.COUNTER)
        self.rows = family.Metric(labels={"model": args["model_name"]})

    def execute(self, requests):
        return [response(getattr(self, do)(x)) for do, x in map(parts_of, requests)]

    def finalize(self):
        for path in json.loads(self.args["model_config"])["parameters"].values():
            open(path["string_value"], "w").close()

    def describe(self, x):
        label = open(os.path.join(self.args["model_repository"], "label.txt")).read()
        found = {"helpers": [helper.NAME, relative.NAME], "label": label, "folder": pb_utils.get_model_dir()}
        return self.args | found | {"pid": os.getpid(), "python": sys.executable}

    def spawn(self, x):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply_async(own_name).get(30)

    def terminate_children(self, x):
        forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(10,))
        forked.start()
        forked.terminate()
        forked.join()
        with subprocess.Popen(["sleep", "10"]) as command:
            command.terminate()
        return forked.exitcode, command.returncode

    def start_a_child(self, x):
        return subprocess.Popen(["sleep", "100"]).pid

    def look_around(self, x):
        here = os.path.dirname(__file__)
        open(here + "/out/written", "w").close()
        return [open(f"{here}/{name}").read() for name in (".env", ".cache/a", "../../stream/label.txt")]

    def surroundings(self, x):
        return os.environ.get("OMP_NUM_THREADS"), os.listdir(os.path.expanduser("~"))

    def as_a_command(self, x):
        return sys.argv[1:], subprocess.check_output(["cat"], text=True, timeout=10)

    def say(self, x):
        print("it was given", x[0])

    def query(self, x):
        return self.database.execute("select 7").fetchone()[0]

    def keep(self, x):
        x += 1
        self.kept.append(x)
        return [int(each.sum()) for each in self.kept]

    def count(self, x):
        self.rows.increment(len(x))

    def shout(self, x):
        print("a printed line")
        pb_utils.Logger.log_info("a logged \\x1b[2Jline")
        raise ValueError("no good")

    def hang(self, x):
        threading.Event().wait()

    def hold_the_gil(self, x):
        ctypes.PyDLL(None).sleep(int(x[0]))
        return os.getpid()

    def leave(self, x):
        sys.exit(3)

    def factorial(self, x):
        n = int(x[0])
        return n * value_of(request_to("plain", "factorial", [n - 1]).exec()) if n else 1

    def from_a_thread(self, x):
        with ThreadPoolExecutor() as pool:
            return pool.submit(lambda: value_of(request_to("plain", "factorial", x).exec())).result()

    def gather(self, x):
        parts = request_to("stream", "count", x).exec(decoupled=True)
        return [value_of(each) for each in list(parts)[:-1]]

    def readiness(self, x):
        return [pb_utils.is_model_ready(name) for name in ("stream", "absent")]
"""

STREAM = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [-1]})
        config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [1]})
        config.set_model_transaction_policy({"decoupled": True})
        return config

    def initialize(self, args):
        self.released, self.cancelled = asyncio.Event(), asyncio.Event()

    async def execute(self, requests):
        (request,) = requests
        do, x = parts_of(request)
        await getattr(self, do)(request.get_response_sender(), x)

    async def count(self, sender, x):
        def send():
            for number in range(x[0]):
                sender.send(response(number))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        threading.Thread(target=send).start()

    async def wait(self, sender, x):
        sender.send(response("waiting"))
        await self.released.wait()
        sender.send(response("released"), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def release(self, sender, x):
        self.released.set()
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def fan_out(self, sender, x):
        answers = await asyncio.gather(*(request_to("plain", "factorial", [n]).async_exec() for n in x))
        sender.send(response(list(map(value_of, answers))), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def until_cancelled(self, sender, x):
        sender.send(response("begun"))
        while not sender.is_cancelled():
            await asyncio.sleep(0.01)
        self.cancelled.set()

    async def after_cancellation(self, sender, x):
        await self.cancelled.wait()
        sender.send(response("seen"), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def depth(self, sender, x):
        calls = request_to("stream", "depth", x - 1).exec(decoupled=True) if x[0] else ()
        sender.send(response(sum(value_of(each) + 1 for each in calls)), flags=1)

    async def forget(self, sender, x):
        pass
"""

SLOTS_CONFIG = """
max_batch_size: 2
sequence_batching {
  control_input { name: "start" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
  control_input { name: "ready" control { kind: CONTROL_SEQUENCE_READY int32_false_true: [0, 1] } }
}
"""

SLOTS = """
class TritonPythonModel:
    sums = [0, 0]

    def execute(self, requests):
        for slot, request in enumerate(requests):
            x, start, ready = (
                pb_utils.get_input_tensor_by_name(request, name).as_numpy().item()
                for name in ("x", "start", "ready")
            )
            if ready:
                self.sums[slot] = x + (0 if start else self.sums[slot])
        texts = [json.dumps([total, os.getpid()]) for total in self.sums[: len(requests)]]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array([[t]], object))]) for t in texts]
"""


def add_model(repository, name, script=PLAIN, config=TENSORS):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(config)
    (repository / name / "label.txt").write_text("a label")
    (repository / name / "1" / "model.py").write_text(COMMON + textwrap.dedent(script))
    (repository / name / "1" / "helper.py").write_text(f"NAME = {name!r}")
    (repository / name / "1" / "out").mkdir()
    put(repository / name / "1", {".env": "a setting", ".cache/a": "cached"})


def marking(path):
    """The configuration with which PLAIN makes this file as it finalizes."""
    return TENSORS + f'parameters {{ key: "mark" value {{ string_value: "{path}" }} }}'


def inputs_of(x):
    array = np.array(x, np.int32)
    return [triton.InferInput("x", array.shape, "INT32").set_data_from_numpy(array)]


class Served:
    def __init__(self, address, http_address, folder):
        self.client = triton.InferenceServerClient(address)
        self.address, self.http_address, self.folder = address, http_address, folder

    def ask(self, do, x=(0,), model="plain", **options):
        result = self.client.infer(model, inputs_of(x), parameters={"do": do}, client_timeout=60, **options)
        return json.loads(result.as_numpy("y").item())

    def load(self, name, *arguments):
        add_model(self.folder, name, *arguments)
        self.client.load_model(name)

    @contextmanager
    def stream(self):
        """Gives functions that send a request, and that take the next answer or error."""
        answers = queue.Queue()

        def take():
            result, error = answers.get(timeout=30)
            return error.message() if error else json.loads(result.as_numpy("y").item())

        def send(do, x=(0,)):
            client.async_stream_infer("stream", inputs_of(x), parameters={"do": do})

        with triton.InferenceServerClient(self.address) as client:
            client.start_stream(lambda result, error: answers.put((result, error)))
            try:
                yield send, take
            finally:
                client.stop_stream(cancel_requests=True)


@contextmanager
def serving(folder, **options):
    add_model(folder, "plain")
    add_model(folder, "stream", STREAM, 'backend: "python"')
    with dinfer.serve(folder, allow_model_control=True, **options) as server:
        served = Served(server.address, server.http_address, folder)
        with closing(served.client):
            yield served


class Anywhere:
    def test_it_finds_its_files_and_arguments(self, served):
        found = served.ask("describe")
        assert (found["helpers"], found["label"]) == (["plain", "plain"], "a label")
        assert found["folder"] == found["model_repository"] + "/1"
        assert (found["model_name"], found["model_version"]) == ("plain", "1")
        assert json.loads(found["model_config"])["input"][0]["dims"] == [-1]
        assert Path(found["folder"]).parents[2].stat().st_mode & 0o077 == 0

    def test_it_finds_hidden_files_empty_folders_and_other_models(self, served):
        assert served.ask("look_around") == ["a setting", "cached", "a label"]
        assert not any((served.folder / "plain/1/out").iterdir())

    def test_a_process_that_it_spawns_can_import_it(self, served):
        assert served.ask("spawn") == "plain"

    def test_it_can_terminate_its_children(self, served):
        assert served.ask("terminate_children") == [-signal.SIGTERM] * 2

    def test_it_has_no_arguments_and_no_input(self, served):
        assert served.ask("as_a_command") == [[], ""]

    def test_it_has_the_users_home_and_threads(self, served):
        threads, names = served.ask("surroundings")
        assert threads == os.environ.get("OMP_NUM_THREADS")
        assert set(names) & set(home := os.listdir(Path.home())) or not home

    def test_execute_runs_on_the_thread_of_initialize(self, served):
        assert served.ask("query") == 7

    def test_an_input_may_be_changed_and_kept(self, served):
        size = 1 << 18  # it travels in shared memory
        assert [served.ask("keep", np.full(size, n)) for n in (1, 2)][-1] == [2 * size, 3 * size]
        with dinfer.Client(served.address) as client:
            wait_until(lambda: not client.status()["gateway"]["live_handles"])

    @pytest.mark.parametrize(("do", "text"), [("shout", "ValueError: no good"), ("leave", "SystemExit: 3")])
    def test_an_exception_fails_only_its_request(self, served, do, text):
        before = served.ask("describe")["pid"]
        with pytest.raises(InferenceServerException, match=f"'plain' failed in execute: {text}"):
            served.ask(do)
        assert served.ask("describe")["pid"] == before

    @pytest.mark.parametrize("do", ["factorial", "from_a_thread"])
    def test_its_one_instance_can_call_itself(self, served, do):
        assert served.ask(do, [4]) == 24

    def test_it_reads_another_models_parts(self, served):
        assert served.ask("gather", [3]) == [0, 1, 2]

    def test_it_can_tell_which_models_are_ready(self, served):
        assert served.ask("readiness") == [True, False]

    def test_its_metrics_have_their_own_names(self, served):
        served.ask("count", [1, 2, 3])
        with urllib.request.urlopen(f"http://{served.http_address}/metrics") as page:
            assert 'plain_rows{model="plain"} 3' in page.read().decode().splitlines()

    def test_a_thread_answers_after_execute_has_returned(self, served):
        with served.stream() as (send, take):
            send("count", [50])
            assert [take() for _ in range(50)] == list(range(50))

    def test_decoupled_coroutines_run_together(self, served):
        with served.stream() as (send, take):
            send("wait")
            assert take() == "waiting"
            send("fan_out", [3, 1, 2])
            assert take() == [6, 1, 2]
            send("release")
            assert take() == "released"

    def test_a_coroutine_can_block_on_a_call_to_itself(self, served):
        with served.stream() as (send, take):
            send("depth", [3])
            assert take() == 3

    def test_a_sender_sees_cancellation(self, served):
        with served.stream() as (send, take):
            send("until_cancelled")
            assert take() == "begun"
        with served.stream() as (send, take):
            send("after_cancellation")
            assert take() == "seen"

    def test_a_request_that_is_dropped_fails(self, served):
        with served.stream() as (send, take):
            send("forget")
            assert "let go of the request without its last response" in take()


class Lifetime:
    @pytest.mark.parametrize(
        ("name", "script", "text"),
        [
            ("lacking", "import no_such_package", f"imports 'no_such_package', which {sys.executable} on"),
            ("classless", "", "needs a class TritonPythonModel"),
            ("failing", PLAIN + "    initialize = lambda *_: 1 / 0", "in initialize: ZeroDivisionError"),
            ("leaving", "sys.exit()", "in the import of 1/model.py: SystemExit"),
            ("crashing", "os.abort()", "crashed each time|ended by signal"),
        ],
        ids=lambda value: value if value.isalpha() else "",
    )
    def test_a_failed_load_says_why(self, served, name, script, text):
        with pytest.raises(InferenceServerException, match=text):
            served.load(name, script)

    def test_an_unload_finalizes_and_leaves_nothing(self, served, tmp_path):
        mark = tmp_path / "finalized"
        served.load("other", PLAIN, marking(mark))
        found = served.ask("describe", model="other")
        assert found["helpers"] == ["other", "other"]
        process = psutil.Process(found["pid"])
        served.client.unload_model("other")
        wait_until(lambda: mark.exists() and not is_alive(process) and not os.path.exists(found["folder"]))

    def test_an_instance_that_is_killed_is_replaced_alone(self, served):
        os.kill(before := served.ask("describe")["pid"], signal.SIGKILL)
        assert served.ask("describe")["pid"] != before
        assert served.ask("gather", [2]) == [0, 1]

    def test_a_sequence_keeps_its_index_and_never_loses_its_state_silently(self, served):
        served.load("slots", SLOTS, TENSORS + SLOTS_CONFIG)

        def step(sequence, x, **flags):
            return served.ask("", [[x]], "slots", sequence_id=sequence, **flags)

        assert [step(1, 1, sequence_start=True)[0], step(2, 10, sequence_start=True)[0]] == [1, 10]
        assert [step(2, 10)[0], step(1, 1)[0], step(2, 10)[0]] == [20, 2, 30]
        os.kill(step(1, 0)[1], signal.SIGKILL)
        with pytest.raises(InferenceServerException, match=r"(?i)sequence"):
            step(1, 1)


@pytest.fixture(scope="module")
def on_ray(ray_address, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("repository"), allow_fault_injection=True) as served:
        yield served


class TestInAnActor(Anywhere):
    @pytest.fixture
    def served(self, on_ray):
        return on_ray

    def test_faults_reach_it(self, served):
        with RemoteFaults(served.address, backend="python") as faults:
            faults.add("execute", model="plain", nth=1, error="persistent", message="injected")
            with pytest.raises(InferenceServerException, match="injected"):
                served.ask("query")
            assert served.ask("query") == 7


class TestTheLifeOfAnActor(Lifetime):
    @pytest.fixture
    def served(self, on_ray):
        return on_ray

    def test_native_code_may_keep_the_gil(self, served, shorten):
        shorten(timers.RENEWAL, 0.1)
        served.load("native")
        before = served.ask("describe", model="native")["pid"]
        assert served.ask("hold_the_gil", [5], "native") == before


class TestOnAStandaloneWorker(Anywhere, Lifetime):
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, ray_address, tmp_path_factory):
        with (
            running("worker", "-c", "python", "--listen", "127.0.0.1:0", "--hang-timeout", 10) as worker,
            serving(tmp_path_factory.mktemp("repository"), remote=worker.address) as served,
        ):
            yield served

    def test_a_run_that_hangs_ends_only_its_own_child(self, served):
        with served.stream() as (send, take):
            send("until_cancelled")
            assert take() == "begun"
            with pytest.raises(InferenceServerException, match="A run had passed --hang-timeout"):
                served.ask("hang")
            send("count", [1])
            assert take() == 0
        assert served.ask("query") == 7


def test_the_command_with_another_environment(tmp_path):
    """Its log has the model's, a worker that is killed is replaced, and a stop waits for `finalize`."""
    repository, mark, log = tmp_path / "models", tmp_path / "finalized", tmp_path / "log"
    python = f"{sys.executable}3"  # the same one, by a name that tells it apart
    add_model(repository, "plain", PLAIN, marking(mark))
    add_model(repository, "second")
    (repository / "plain" / "dinfer.yaml").write_text("environment: mine")
    command = "serve", repository, "--grpc-port", 0, "--http-port", 0
    with (
        log.open("w") as stderr,
        running(*command, env={"DINFER_PYTHON_MINE": python}, stderr=stderr) as server,
    ):
        served = Served(server.address, "", repository)
        found = served.ask("describe")
        assert (found["python"], served.ask("as_a_command")) == (python, [[], ""])
        with pytest.raises(InferenceServerException):
            served.ask("shout")
        lines = "a printed line", r"info plain: a logged \x1b[2Jline", 'raise ValueError("no good")'
        wait_until(lambda: all(line in log.read_text() for line in lines))
        child = psutil.Process(served.ask("start_a_child"))
        served.ask("say", [1])
        served.ask("say", [2], "second")
        wait_until(lambda: "given 1" in log.read_text() and "given 2" in log.read_text(), 4)
        os.kill(found["pid"], signal.SIGKILL)
        assert served.ask("describe")["pid"] != found["pid"]
        wait_until(lambda: not os.path.exists(found["folder"]) and not is_alive(child))
        assert not mark.exists()
    assert mark.exists()
    assert "\x1b" not in log.read_text()
