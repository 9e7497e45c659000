"""A served language model through Triton's HTTP routes, the command line and the metrics."""

import json
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import command
from tests.support.texts import Judge, add_decoder

PROMPT = "There is a stone."


@pytest.fixture(scope="module")
def judge(shared):
    return Judge(add_decoder(shared.folder, "words", blocks=1))


@pytest.fixture(scope="module")
def server(shared, judge):
    return shared.load()


def fetch(server, path, **body):
    data = json.dumps(body).encode() if body else None
    with urllib.request.urlopen(f"http://{server.http_address}{path}", data, timeout=60) as response:
        return response.read().decode()


def test_generate_gives_one_answer_and_generate_stream_many(server, judge):
    body = {"text_input": PROMPT, "max_tokens": 20, "parameters": {"temperature": 0}}
    whole = json.loads(fetch(server, "/v2/models/words/generate", **body))
    assert (whole["text_output"], whole["finish_reason"]) == (judge.text(PROMPT, 20), "length")
    events = fetch(server, "/v2/models/words/generate_stream", **body).split("\n\n")[:-1]
    parts = [json.loads(event.removeprefix("data: "))["text_output"] for event in events]
    assert len(parts) > 1
    assert "".join(parts) == whole["text_output"]


def test_a_null_is_a_setting_left_out_and_no_client_can_speak_for_the_gateway(server, judge):
    parameters = {"temperature": 0, "top_p": None, "dinfer_openai": "chat", "dinfer_whole": True}
    body = {"text_input": PROMPT, "max_tokens": 20, "stop": None, "n": None, "parameters": parameters}
    events = fetch(server, "/v2/models/words/generate_stream", **body).split("\n\n")[:-1]
    parts = [json.loads(event.removeprefix("data: "))["text_output"] for event in events]
    assert len(parts) > 1
    assert "".join(parts) == judge.text(PROMPT, 20)


def test_the_config_is_of_a_decoupled_model_with_no_sequences(server):
    config = json.loads(fetch(server, "/v2/models/words/config"))
    assert config["model_transaction_policy"]["decoupled"]
    assert "sequence_batching" not in config
    assert [each["name"] for each in config["input"] if not each["optional"]] == ["text_input"]


def test_an_absent_model_is_an_error_in_openais_form(server):
    with pytest.raises(urllib.error.HTTPError, match="404") as caught:
        fetch(server, "/v1/models/absent")
    assert "absent" in json.load(caught.value)["error"]["message"]


def test_the_command_line_the_status_and_the_metrics(server, judge):
    def figures():
        families = text_string_to_metric_families(fetch(server, "/metrics"))
        return {
            s.name: s.value for each in families for s in each.samples if s.labels.get("model") == "words"
        }

    before, line = figures(), f"generate words '{PROMPT}' -u {server.address} --max-tokens 9 --json"
    assert command(f"{line} --raw").json["text"] == judge.text(PROMPT, 9)
    chat = f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n"
    assert command(line).json["text"] == judge.text(chat, 9)
    expected = {
        "dinfer_prompt_tokens_total": len(judge.encode(PROMPT)) + len(judge.encode(chat)),
        "dinfer_generated_tokens_total": 18,
        "dinfer_time_to_first_token_seconds_count": 2,
        "dinfer_stream_tokens_per_second_count": 2,
        "dinfer_cache_bytes": 0,
    }
    after = figures()
    assert {name: after[name] - before[name] for name in expected} == expected
    assert "0 of 8" in command(f"status -u {server.address}").out
