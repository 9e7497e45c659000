"""The list of slow tests, tests/slow.txt."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
SLOW = [line for line in (TESTS / "slow.txt").read_text().splitlines() if line and not line.startswith("#")]
_PLACES = {f"{TESTS.name}/{line}": place for place, line in enumerate(SLOW)}


def place_among_slow(test_id):
    """Where the list names a test, or its class or file. None for a quick test."""
    file, name, *_ = test_id.partition("[")[0].split("::")
    return _PLACES.get(f"{file}::{name}", _PLACES.get(file))
