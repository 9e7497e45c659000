"""Streams of both kinds of export, greedy and sampled, while the worker of each stage is killed."""

import contextlib

import openai
import pytest

import dinfer
from dinfer.testing import RemoteFaults
from tests.support.processes import wait_until
from tests.support.texts import OLD_ROUTE, Judge, add_decoder, at_once, official_client

pytestmark = OLD_ROUTE

KINDS, TOKEN, COUNT = ("genai", "optimum"), "open-sesame", 60
GREEDY = [{"model": kind, "prompt": "The sea " * n, "count": COUNT} for kind in KINDS for n in (1, 4, 20)]
SAMPLED = [each | {"temperature": 0.8, "top_p": 0.9, "seed": seed} for seed, each in enumerate(GREEDY)]


@pytest.mark.parametrize(("stages", "replicas"), [(3, 1), (2, 2)])
def test_a_kill_in_mid_stream_changes_no_token(ray_address, tmp_path, monkeypatch, stages, replicas):
    monkeypatch.setenv("DINFER_TOKEN", TOKEN)
    judges = {kind: Judge(add_decoder(tmp_path, kind, kind, blocks=3)) for kind in KINDS}
    with (
        dinfer.serve(tmp_path, stages=stages, replicas=replicas, allow_fault_injection=True) as server,
        dinfer.Client(server.address) as watcher,
        official_client(server.http_address, TOKEN) as client,
    ):
        with pytest.raises(openai.AuthenticationError):
            at_once(client.with_options(api_key="wrong"), GREEDY[:1])
        expected = [judges[each["model"]].text(each["prompt"], COUNT) for each in GREEDY]
        expected += [at_once(client, [each])[0] for each in SAMPLED]
        assert len(set(expected)) == len(expected)

        def is_repaired(kills):
            status = watcher.status()
            counts = {len(stage["workers"]) for model in status["models"] for stage in model["stages"]}
            return status["replacements"] == kills and counts == {replicas}

        for stage in range(stages):
            # The models share their workers.
            victim = watcher.status()["models"][0]["stages"][stage]["workers"][0]
            assert victim in {w for each in watcher.status()["models"][1]["stages"] for w in each["workers"]}
            with contextlib.closing(RemoteFaults(server.address, worker=victim)) as faults:
                faults.add("execute", nth=COUNT * 2 // 3, crash=True)
            assert at_once(client, GREEDY + SAMPLED) == expected
            wait_until(lambda kills=stage + 1: is_repaired(kills), 60)
