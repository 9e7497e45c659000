"""The same requests to the real Triton and to dinfer give the same answers, shapes and errors.

Every `agreed` and `infer` compares the two. What is asserted after that shows that they did not agree
by accident, as they would by both refusing a request that is badly written. It is one file so that
each server starts once.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as by_grpc
from tritonclient.utils import triton_to_np_dtype

import dinfer
from tests.support.processes import wait_until
from tests.triton_parity.ensembles import UNSOUND
from tests.triton_parity.servers import Answer, Failure

CODES = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED".split()
INVALID, INTERNAL, UNIMPLEMENTED = ("INVALID_ARGUMENT", "400"), ("INTERNAL", "500"), ("UNIMPLEMENTED", "501")
PARAMETERS = {"count": -3, "share": 0.25, "word": 'a "é"', "is_so": True}
X = np.array([3, 4], np.float32)


def rows(count, value=1.0):
    return np.full((count, 2), value, np.float32)


def at_once(ask, values):
    with ThreadPoolExecutor(len(values)) as pool:
        return list(pool.map(ask, values))


def test_a_call_of_dinfers_own_that_reaches_triton_says_so(servers):
    with dinfer.Client(servers[0].address) as client, pytest.raises(dinfer.Error, match="is it Triton"):
        client.status()


class TestPythonModels:
    @pytest.mark.parametrize(
        "case",
        "plain reversed_outputs only_text no_outputs unlisted_output other_type other_shape no_elements "
        "strided objects fixed_width_bytes in_place dlpack by_sender logs setting".split(),
    )
    def test_outputs_come_as_the_model_made_them(self, servers, api, case):
        theirs, ours = (server.infer(api, "scripted", {"case": case, "x": X}) for server in servers)
        assert isinstance(theirs, Answer)
        assert ours == theirs
        assert ours.order == theirs.order

    @pytest.mark.parametrize("outputs", [["y"], ["y", "text"]], ids=str)
    @pytest.mark.parametrize("case", ["request", "only_text"])
    def test_only_requested_outputs_come(self, infer, case, outputs):
        assert set(infer("scripted", {"case": case}, outputs).outputs) <= set(outputs)

    def test_what_a_model_sees_of_a_bare_request(self, infer):
        assert infer("scripted", {"case": "request"}).seen["lacks_x"]

    def test_what_it_sees_of_a_full_one(self, infer):
        options = {"parameters": PARAMETERS, "request_id": "seven", "timeout": 50_000_000, "priority": 1}
        inputs = {"case": "request", "x": X, "matrix": np.zeros((0, 3), np.int32)}
        answer = infer("scripted", inputs, ["text"], **options)
        assert (answer.id, answer.seen["parameters"]) == ("seven", PARAMETERS)

    @pytest.mark.parametrize("sequence", [5, "five"])
    def test_a_model_with_no_state_still_sees_a_sequence(self, infer, sequence):
        answer = infer("scripted", {"case": "request"}, sequence_id=sequence, sequence_end=True)
        assert answer.seen["sequence"] == [sequence, 2]

    def test_every_type_goes_in_and_comes_out(self, infer):
        kinds = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64".split()
        inputs = {kind: np.arange(6).reshape(2, 3).astype(triton_to_np_dtype(kind)) for kind in kinds}
        inputs["STRING"] = np.array([[b"", b"\x00\xff"], ["é".encode(), b"x" * 70_000]], object)
        answer = infer("echo", inputs)
        assert all(answer[f"same_{name}"] == array.tolist() for name, array in inputs.items())

    def test_a_large_tensor_does(self, infer):
        x = np.arange(200_000, dtype=np.float32).reshape(2, -1)
        assert infer("echo", {"FP32": x})["same_FP32"] == x.tolist()

    @pytest.mark.parametrize(("version", "value"), [("1", 10.5), ("2", 20.5), ("", 20.5)])
    def test_each_version_has_its_own_modules(self, infer, version, value):
        assert infer("scale", {"x": rows(4)}, model_version=version)["y"] == rows(4, value).tolist()

    def test_execute_is_given_a_batch_of_requests_and_an_error_fails_only_its_own(self, agreed):
        def ask(server):
            return at_once(
                lambda x: server.infer(by_grpc, "scale", {"x": x}), [rows(1), rows(2), rows(1, -1)]
            )

        one, two, negative = agreed(ask)
        assert (one["requests"], two["requests"], negative.models_words) == ([[3]], [[3], [3]], ["negative"])

    def test_an_exception_fails_the_whole_batch(self, agreed):
        def ask(server):
            return at_once(lambda x: server.infer(by_grpc, "scale", {"x": x}), [rows(2), rows(2, np.nan)])

        assert [each.models_words for each in agreed(ask)] == [["not a number"]] * 2

    @pytest.mark.parametrize("code", ["", *CODES])
    def test_an_error_has_its_code_and_its_words(self, infer, code):
        assert infer("scripted", {"case": f"error {code}"}).models_words == ["it says no"]

    @pytest.mark.parametrize("case", ["raises", "raises_its_own", "no_response", "not_a_response"])
    def test_a_fault_in_the_model_fails_one_request(self, infer, case):
        assert infer("scripted", {"case": case}).status in INTERNAL
        assert infer("scripted", {"case": "plain"})["text"] == [b"hello"]

    @pytest.mark.parametrize(
        ("model", "inputs", "outputs"),
        [
            pytest.param("scripted", {}, [], id="missing input"),
            pytest.param("scripted", {"case": "plain", "other": X}, [], id="unknown input"),
            pytest.param("scripted", {"case": "plain"}, ["other"], id="unknown output"),
            pytest.param("scripted", {"case": "plain", "x": X.astype(np.int32)}, [], id="type"),
            pytest.param("scripted", {"case": "plain", "x": rows(1)}, [], id="rank"),
            pytest.param("scripted", {"case": "plain", "three": np.arange(4)}, [], id="size"),
            pytest.param("scale", {"x": X}, [], id="no batch"),
            pytest.param("scale", {"x": rows(5)}, [], id="large batch"),
            pytest.param("echo", {"FP32": rows(1), "FP64": np.ones((2, 2))}, [], id="unequal batches"),
            pytest.param("both_versions", {"x": rows(5)}, [], id="ensemble's large batch"),
            pytest.param("chain", {"case": "plain"}, [], id="ensemble's missing input"),
            pytest.param("chain", {"case": "plain", "later": "plain"}, ["between"], id="inner tensor"),
        ],
    )
    def test_a_bad_request_is_refused(self, infer, model, inputs, outputs):
        assert infer(model, inputs, outputs).status in INVALID

    def test_an_optional_input_does_not_stand_in_for_a_required_one(self, servers):
        """Triton only counts the inputs, and so the model crashes."""
        theirs, ours = (server.infer(by_grpc, "scripted", {"x": X}) for server in servers)
        assert (theirs.status, ours.status) == ("INTERNAL", "INVALID_ARGUMENT")

    @pytest.mark.parametrize("model", ["scripted", "echo", "scale", "parts", "controlled", "both_versions"])
    def test_metadata(self, agreed, api, model):
        def ask(server):
            options = {"as_json": True} if api is by_grpc else {}
            metadata = server.call(api, "get_model_metadata", model, **options)
            metadata.pop("properties", None)  # dinfer's own additions, in the protocol's place for them
            return metadata

        assert agreed(ask)["name"] == model

    @pytest.mark.parametrize("model", ["scripted", "echo", "parts", "controlled", "nested", "each_part"])
    def test_what_clients_read_in_a_config(self, agreed, model):
        def ask(server):
            config = server.call(by_grpc, "get_model_config", model).config
            return (
                (config.name, config.backend, config.max_batch_size, dict(config.parameters)),
                [(each.name, each.data_type, each.dims, each.optional) for each in config.input],
                [(each.name, each.data_type, each.dims) for each in config.output],
                (config.WhichOneof("scheduling_choice"), config.model_transaction_policy.decoupled),
                config.ensemble_scheduling,
            )

        assert agreed(ask)[0][0] == model


class TestEnsembles:
    @pytest.mark.parametrize("model", ["wrapped", "nested"])
    @pytest.mark.parametrize("optional", [{}, {"x": X}], ids=["bare", "with x"])
    def test_a_step_is_given_the_request(self, infer, model, optional):
        options = {"parameters": PARAMETERS, "request_id": "seven", "timeout": 50_000_000}
        answer = infer(model, {"case": "request"} | optional, **options)
        assert (answer.model, answer.seen["id"], answer.seen["lacks_x"]) == (model, "seven", not optional)

    @pytest.mark.parametrize("case", ["only_text", "other_type", "other_shape", "no_elements", "objects"])
    def test_outputs_come_as_the_last_step_made_them(self, infer, case):
        assert infer("nested", {"case": case}).outputs

    @pytest.mark.parametrize(("case", "lacks_x"), [("plain", False), ("only_text", True)])
    def test_a_step_feeds_the_next_or_leaves_its_optional_input_out(self, infer, case, lacks_x):
        assert infer("chain", {"case": case, "later": "request"}).seen["lacks_x"] == lacks_x

    @pytest.mark.parametrize("case", ["other_type", "other_shape"])
    def test_a_step_refuses_what_the_last_made_wrongly(self, infer, case):
        assert infer("chain", {"case": case, "later": "request"}).status in INVALID

    @pytest.mark.parametrize("case", ["raises", *(f"error {code}" for code in CODES)])
    def test_a_steps_error_has_its_code_and_its_words(self, infer, case):
        assert infer("nested", {"case": case}).models_words

    def test_a_step_that_no_requested_output_needs_is_not_run(self, infer):
        inputs = {"case": "says raises"}
        assert infer("with_a_tail", inputs, ["y"]).order == ["y"]
        assert infer("with_a_tail", inputs).models_words == ["it broke"]

    def test_nor_is_one_that_has_an_input_of_its_own(self, servers):
        """Triton then reports a deadlock."""
        theirs, ours = (
            server.infer(by_grpc, "fork", {"x": rows(4), "other": rows(4, -1)}, ["y"]) for server in servers
        )
        assert "deadlock" in theirs.message
        assert ours["y"] == rows(4, 20.5).tolist()

    # No branch fails here: Triton may crash if one does while another is running.
    def test_independent_steps_run_at_once_and_so_share_a_batch(self, infer):
        assert infer("fork", {"x": rows(2), "other": rows(2)})["requests"] == [[2], [2]]

    def test_steps_have_their_versions_and_a_tensor_is_both_an_output_and_an_input(self, infer):
        answer = infer("both_versions", {"x": rows(4)})
        assert (answer["first"], answer["y"]) == (rows(4, 10.5).tolist(), rows(4, 210.5).tolist())

    def test_a_step_batches_the_requests_of_an_ensemble(self, agreed):
        def ask(server):
            return at_once(lambda n: server.infer(by_grpc, "both_versions", {"x": rows(1, n)}), range(4))

        assert [(each["requests"], each["y"][0][0]) for each in agreed(ask)] == [
            ([[4]], 200 * n + 10.5) for n in range(4)
        ]

    @pytest.mark.parametrize("name", UNSOUND)
    def test_an_unsound_one_fails_to_load(self, servers, name):
        theirs, ours = (server.call(by_grpc, "load_model", name) for server in servers)
        assert isinstance(theirs, Failure)
        assert isinstance(ours, Failure)
        assert re.search(rf"\b{UNSOUND[name][0]}\b", ours.message)
        assert not any(server.call(by_grpc, "is_model_ready", name) for server in servers)


class TestCalls:
    @pytest.fixture
    def call(self, agreed):
        def call(how, model, inputs, **arguments):
            text = json.dumps({"how": how, "model_name": model, "inputs": inputs, **arguments})
            outer = {"request_id": "outer", "parameters": {"outer": 1}}
            return agreed(lambda server: server.infer(by_grpc, "caller", {"call": text}, **outer).seen)

        return call

    @pytest.mark.parametrize("how", ["exec", "async_exec", "parts"])
    @pytest.mark.parametrize("model", ["scripted", "nested"])
    def test_a_call_inherits_nothing_of_the_request(self, call, how, model):
        (response,) = call(how, model, {"case": "request"})
        assert "outer" not in response["text"][2]

    def test_it_has_what_it_is_given(self, call):
        given = {"request_id": "inner", "correlation_id": 4, "flags": 1, "timeout": 50_000_000}
        inputs = {"case": "request", "x": [1, 2]}
        (response,) = call("exec", "scripted", inputs, outputs=["text"], parameters={"k": 1}, **given)
        assert list(response) == ["text"]

    def test_it_can_name_a_version(self, call):
        (response,) = call("exec", "scale", {"x": [[1]] * 4}, model_version=1)
        assert response["y"] == ["float32", [4, 1], str([[10.5]] * 4)]

    def test_calls_at_once_are_batched(self, call):
        responses = call("four_at_once", "scale", {"x": [[1]]})
        assert [each["requests"][2] for each in responses] == ["[[4]]"] * 4

    # Triton gives every failed call the code INTERNAL. dinfer keeps the callee's, so codes are not compared.
    @pytest.mark.parametrize("how", ["exec", "async_exec"])
    @pytest.mark.parametrize(
        ("model", "inputs", "arguments", "words"),
        [
            ("scripted", {"case": "raises"}, {}, ["<<it broke>>"]),
            ("nested", {"case": "error NOT_FOUND"}, {}, ["<<it says no>>"]),
            ("scripted", {"case": [1]}, {}, []),
            ("scripted", {"case": "plain"}, {"outputs": ["other"]}, []),
            ("scripted", {"case": "plain"}, {"model_version": 7}, []),
            ("absent", {"case": "plain"}, {}, []),
            ("parts", {"script": "a."}, {}, []),
        ],
    )
    def test_a_failure_is_a_response(self, call, how, model, inputs, arguments, words):
        assert call(how, model, inputs, **arguments) == [{"error": words}]

    @pytest.mark.parametrize("how", ["parts", "async_parts"])
    @pytest.mark.parametrize(("script", "count"), [("a b.", 2), ("a b .", 3), (".", 1)])
    def test_a_decoupled_model_gives_an_iterator(self, call, how, script, count):
        assert len(call(how, "parts", {"script": script})) == count


class TestDecoupled:
    @pytest.mark.parametrize("empty_final", [False, True])
    @pytest.mark.parametrize("script", ["a b .", "a b.", "a.", ".", "a error.", "error.", "a raise"])
    def test_a_stream_has_each_response_with_its_id_and_flag(self, agreed, script, empty_final):
        messages = agreed(
            lambda server: server.stream(("parts", {"script": script}), empty_final=empty_final)
        )
        assert len(messages) >= len(script.rstrip(".").split())

    def test_an_error_ends_the_answer(self, servers):
        """Triton goes on after one with no final flag. In dinfer a request either fails or does not."""
        theirs, ours = (server.stream(("parts", {"script": "a error b."})) for server in servers)
        first, (_, is_final, error), _ = theirs
        assert not is_final
        assert ours == [first, ("r0", True, error)]

    def test_a_long_answer_keeps_its_order(self, agreed):
        script = " ".join(map(str, range(100))) + "."
        messages = agreed(lambda server: server.stream(("parts", {"script": script})))
        assert [int(outputs["text"][2][0]) for _, _, outputs in messages] == list(range(100))

    def test_a_later_request_overtakes_one_that_is_held(self, agreed):
        def ask(server):
            with server.streaming("parts", {"script": "hold late."}, request_id="held") as (client, take):
                server.send(client, "parts", {"script": "early."}, request_id="quick")
                first = take()
                server.send(client, "parts", {"script": "release ."})
                return first, take()

        assert [each.id for each in agreed(ask)] == ["quick", "held"]

    def test_other_models_and_errors_share_a_stream(self, agreed):
        requests = [("scripted", {"case": case}) for case in ("plain", "raises", "only_text")]
        requests.append(("nested", {"case": "plain"}))
        messages = agreed(lambda server: sorted(server.stream(*requests), key=lambda message: message[0]))
        assert [isinstance(held, Failure) for _, _, held in messages] == [False, True, False, False]

    @pytest.mark.parametrize("model", ["absent", "scripted"])
    def test_a_refusal_is_final(self, servers, model):
        """Triton gives it no flag, so a client that counts final responses would wait for ever."""
        (theirs,), (ours,) = (server.stream((model, {"case": X})) for server in servers)
        assert (theirs[1], ours[1]) == (None, True)
        assert ours[::2] == theirs[::2]

    @pytest.mark.parametrize("script", ["plain.", "plain only_text objects .", ".", "error.", "raises."])
    def test_the_later_steps_of_an_ensemble_run_for_each_response(self, agreed, script):
        # Which message has the flag depends on whether the last step or the first one ends sooner.
        def ask(server):
            messages = server.stream(("each_part", {"script": script}), empty_final=True)
            assert [is_final for _, is_final, _ in messages] == [False] * (len(messages) - 1) + [True]
            return [held for _, _, held in messages if held]

        assert len(agreed(ask)) == len(script.rstrip(".").split())

    def test_a_model_learns_that_its_client_has_cancelled(self, agreed):
        def ask(server):
            with server.streaming("parts", {"script": "endless ."}) as (client, take):
                first = take()
                client.stop_stream(cancel_requests=True)
            return first["text"], server.post("parts/generate", {"script": "cancelled."}).bodies[0]["text"]

        assert agreed(ask) == ([b"more"], "True")

    @pytest.mark.parametrize("model", ["parts", "each_part"])
    def test_it_cannot_be_asked_for_one_answer(self, infer, model):
        assert infer(model, {"script": "plain."}).status in UNIMPLEMENTED


class TestGenerate:
    @pytest.mark.parametrize("path", ["generate", "generate_stream", "versions/1/generate"])
    @pytest.mark.parametrize("case", ["plain", "one_element", "no_elements", "other_shape", "no_outputs"])
    def test_outputs_are_scalars_or_flat_lists(self, agreed, path, case):
        assert agreed(lambda server: server.post(f"scripted/{path}", {"case": case})).status == 200

    @pytest.mark.parametrize(
        "fields",
        [
            {"x": 1, "flag": True, "words": "é", "matrix": 5},
            {
                "x": [1, 2.5],
                "words": ["a", ""],
                "matrix": [1, 2, 3],
                "pairs": [1, 2, 3, 4],
                "three": [1, 2, 3],
            },
            {"x": []},
            {"x": [[1], [2]]},
            PARAMETERS,
            {"parameters": PARAMETERS | {"x": [1, 2]}},
            {"id": "seven"},
        ],
        ids=str,
    )
    def test_a_key_is_an_input_or_a_parameter(self, agreed, fields):
        assert (
            agreed(lambda server: server.post("scripted/generate", {"case": "request"} | fields)).status
            == 200
        )

    @pytest.mark.parametrize(
        ("model", "body"), [("echo", {"BOOL": True, "INT64": [-(2**62), 1]}), ("nested", {"case": "plain"})]
    )
    def test_with_a_batch_and_with_an_ensemble(self, agreed, model, body):
        assert agreed(lambda server: server.post(f"{model}/generate", body)).status == 200

    @pytest.mark.parametrize("path", ["generate", "generate_stream"])
    @pytest.mark.parametrize(
        ("model", "body", "status"),
        [
            ("absent", {}, 404),
            ("scripted", {}, 400),
            ("scripted", {"case": "plain", "three": [1, 2]}, 400),
            ("scripted", {"case": "plain", "pairs": [1, 2, 3]}, 400),
            ("scripted", {"case": "plain", "other": [1]}, 400),
            ("scripted", {"case": "plain", "other": None}, 400),
            ("scripted", {"case": "plain", "parameters": {"parameters": {}}}, 400),
        ],
    )
    def test_a_bad_request_is_refused(self, agreed, path, model, body, status):
        assert agreed(lambda server: server.post(f"{model}/{path}", body)).status == status

    @pytest.mark.parametrize(
        "body",
        ["{", "[1]", {"case": 5}, *({"case": "plain", key: 1.5} for key in ("matrix", "flag", "parameters"))],
        ids=str,
    )
    def test_bad_json_is_the_clients_fault(self, servers, body):
        """Triton calls it its own, which makes clients try again."""
        theirs, ours = (server.post("scripted/generate", body) for server in servers)
        assert (theirs.status, ours.status, ours.bodies) == (500, 400, theirs.bodies)

    @pytest.mark.parametrize("path", ["generate", "generate_stream"])
    @pytest.mark.parametrize(("case", "status"), [("error INVALID_ARG", 400), ("raises", 500)])
    def test_a_models_error_has_the_status_that_infer_gives_it(self, servers, path, case, status):
        """Triton has 400 for all, so its clients take a model's crash for their own fault.

        It also sends one that comes first as an event, which no client of events reads after such a status.
        """
        theirs, ours = (server.post(f"scripted/{path}", {"case": case}) for server in servers)
        assert (theirs.status, ours.status) == (400, status)
        assert (ours.content_type, ours.bodies) == ("application/json", theirs.bodies)

    @pytest.mark.parametrize("script", ["a b .", "a b.", ".", "a error.", "a raise"])
    def test_a_stream_has_an_event_for_each_response(self, agreed, script):
        page = agreed(lambda server: server.post("parts/generate_stream", {"script": script}))
        assert len(page.bodies) == len(script.rstrip(".").split())

    def test_so_has_that_of_an_ensemble(self, agreed):
        page = agreed(lambda server: server.post("each_part/generate_stream", {"script": "plain plain ."}))
        assert [body["text"] for body in page.bodies] == ["hello"] * 2

    @pytest.mark.parametrize("script", ["a.", "a ."])
    def test_a_decoupled_model_may_give_one_response(self, agreed, script):
        assert (
            agreed(lambda server: server.post("parts/generate", {"script": script})).bodies[0]["text"] == "a"
        )

    @pytest.mark.parametrize("script", ["a b.", "."])
    def test_any_other_number_is_an_error(self, servers, script):
        """Triton sends the error as a success."""
        theirs, ours = (server.post("parts/generate", {"script": script}) for server in servers)
        assert (theirs.status, ours.status, ours.bodies) == (200, 400, theirs.bodies)


class TestSequences:
    @staticmethod
    def steps(infer, model, first):
        """Two sequences take turns. The first id is used again after its end."""
        turns = [(0, "start"), (1, "start"), (0, ""), (1, "end"), (0, "end"), (0, "start end")]
        return [
            infer(
                model,
                {"x": rows(1, 2**place)},
                sequence_id=first + sequence,
                sequence_start="start" in flags,
                sequence_end="end" in flags,
            )
            for place, (sequence, flags) in enumerate(turns)
        ]

    def test_the_server_makes_the_control_inputs(self, infer):
        seen = [answer.seen for answer in self.steps(infer, "controlled", 2**40)]
        assert [each["END"][1] for each in seen] == [[[-7]]] * 3 + [[[7]]] * 3

    def test_onnx_state_stays_on_the_server(self, infer):
        assert [answer["y"][0][0] for answer in self.steps(infer, "running_sum", 10)] == [
            1,
            2,
            5,
            -10,
            -21,
            -32,
        ]

    def test_a_sequence_goes_through_an_ensemble(self, infer):
        seen = [answer.seen for answer in self.steps(infer, "summed", 20)]
        assert [each["x"][1][0][0] for each in seen] == [1, 2, 5, -10, -21, -32]

    @pytest.mark.parametrize("model", ["controlled", "running_sum", "summed"])
    @pytest.mark.parametrize(
        ("inputs", "options"),
        [
            pytest.param({"x": rows(1)}, {}, id="no sequence"),
            pytest.param({"x": rows(1)}, {"sequence_id": 99}, id="no start"),
            pytest.param({"x": rows(2)}, {"sequence_id": 98, "sequence_start": True}, id="two rows"),
            pytest.param(
                {"x": rows(1), "END": rows(1)}, {"sequence_id": 97, "sequence_start": True}, id="END"
            ),
        ],
    )
    def test_a_bad_step_is_refused(self, infer, model, inputs, options):
        assert infer(model, inputs, **options).status in INVALID


class TestModelControl:
    def test_only_the_named_models_and_their_steps_are_loaded_at_the_start(self, agreed):
        def ask(server):
            index = server.call(by_grpc, "get_model_repository_index").models
            return {each.name for each in index}, {
                (each.name, each.version) for each in index if each.state == "READY"
            }

        known, ready = agreed(ask)
        assert ready >= {("scale", "1"), ("scale", "2"), ("parts", "1")}
        assert "greeter" in known - {name for name, _ in ready}

    def test_a_load_can_bring_its_own_config(self, servers, agreed):
        def load(**parameters):
            config = {
                "backend": "python",
                "input": [{"name": "name", "data_type": "TYPE_STRING", "dims": [1]}],
                "output": [{"name": "text", "data_type": "TYPE_STRING", "dims": [1]}],
                "parameters": {key: {"string_value": value} for key, value in parameters.items()},
            }
            options = {"config": json.dumps(config)} if parameters else {}
            return at_once(lambda server: server.call(by_grpc, "load_model", "greeter", **options), servers)

        def greeting():
            return agreed(lambda server: server.infer(by_grpc, "greeter", {"name": "Ada"}))

        # dinfer tells a model that is not loaded from one that does not exist.
        before = [server.infer(by_grpc, "greeter", {"name": "Ada"}).status for server in servers]
        assert before == ["NOT_FOUND", "FAILED_PRECONDITION"]
        assert load(greeting="Salve") == [None, None]
        assert greeting()["text"] == [b"Salve, Ada"]

        theirs, ours = load(greeting="Hej", needs="no_such_package")
        assert "no_such_package" in theirs.message
        assert "no_such_package" in ours.message
        assert greeting()["text"] == [b"Salve, Ada"]

        assert load() == [None, None]  # its files have not changed
        assert greeting()["text"] == [b"Salve, Ada"]

        assert agreed(lambda server: server.call(by_grpc, "unload_model", "greeter")) is None
        wait_until(lambda: not any(server.call(by_grpc, "is_model_ready", "greeter") for server in servers))
        assert load() == [None, None]
        assert greeting()["text"] == [b"Hello, Ada"]

    def test_dinfer_also_joins_each_part_with_a_whole(self, servers):
        """Triton refuses such an ensemble, though it has a plain meaning."""
        theirs, ours = (server.call(by_grpc, "load_model", "parts_and_a_whole") for server in servers)
        assert ("different decoupled models" in theirs.message, ours) == (True, None)
        page = servers[1].post(
            "parts_and_a_whole/generate_stream", {"script": "in_place in_place.", "x": [3, 4]}
        )
        assert [body["y"] for body in page.bodies] == [[4, 5], [4, 5]]
