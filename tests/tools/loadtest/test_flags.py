import pytest

from dinfer.cli.flags.loadtest import parse_load
from tests.support.command import command


@pytest.mark.parametrize(
    ("concurrency", "rate", "levels"),
    [
        (None, None, (1,)),
        ("8,2", None, (8, 2)),
        ("2:4", None, (2, 3, 4)),
        ("1:10:4,32", None, (1, 5, 9, 32)),
        (None, "0.1:0.3:0.1", (0.1, 0.2, 0.3)),
    ],
)
def test_levels(concurrency, rate, levels):
    assert parse_load(concurrency, rate, poisson=False)[1] == levels


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Name the model"),
        *((f"m --concurrency '{text}'", "takes N,") for text in ("", "0", "1.5", "4:2", "1:4:0", "1:2:3:4")),
        ("m --rate nan", "--rate takes N,"),
        ("m --rate 1:1000", "over 100 steps"),
        ("m --rate 5 --concurrency 2", "not both"),
        ("m --poisson", "--poisson needs --rate"),
        ("m --duration inf", "inf is not from"),
        ("m --max-p99-ms nan", "nan is not from"),
        ("m --max-error-rate 5", "5 is not from 0 to 1"),
        ("m --shards 2", "--shards needs --merge"),
        ("m -u nowhere", "HOST:PORT"),
        ("--merge a b", "takes no NAME"),
        ("--merge a --duration 10", "takes no --duration"),
        ("--merge a --wait 5", "--wait needs --shards"),
    ],
)
def test_wrong_usage(flags, words):
    result = command(f"loadtest {flags}")
    assert result.status == 2
    assert words in result.err
