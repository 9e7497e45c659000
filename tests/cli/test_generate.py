"""`dinfer generate` in its own process."""

import signal
import subprocess
import sys

import pytest

from dinfer.cli.views.generate import print_text
from dinfer.serving.generation.text import Ending
from tests.support.command import command
from tests.support.decoders import export
from tests.support.texts import Judge


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("model"), blocks=2, context=4096)


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [("--raw", "Hello"), ("--stages 2", "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")],
)
def test_the_text_is_the_plain_loops(folder, flags, prompt):
    report, judge = command(f"generate {folder} Hello --max-tokens 20 --json {flags}").json, Judge(folder)
    assert (report["text"], report["finish_reason"]) == (judge.text(prompt, 20), "length")
    assert (report["prompt_tokens"], report["generated_tokens"]) == (len(judge.encode(prompt)), 20)
    assert min(report["first_token_ms"], report["tokens_per_second"]) > 0


def test_a_models_text_stays_text_on_the_terminal(capsys):
    print_text(["\x1b[2J\r\u202e", "é\u00a0👩\u200d🔬\t\n", Ending("stop", 5, 2)], 0, as_json=False)
    out, err = capsys.readouterr()
    assert out == "\\x1b[2J\\r\\u202eé\u00a0👩\u200d🔬\t\n"
    assert err.startswith("2 tokens after a prompt of 5: the first in")


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--temperature 9", "temperature"), ("-u 127.0.0.1:1 --stages 2", "planning"), ("--tls", "need -u")],
)
def test_wrong_flags_are_found_before_the_model_is_read(flags, words):
    result = command(f"generate absent Hello {flags}")
    assert (result.status, words in result.err) == (2, True)


def test_an_interruption_ends_it_quietly(folder):
    line = [sys.executable, "-m", "dinfer", "generate", folder, "Hello", "--max-tokens", "4000"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == (b"", 130)
