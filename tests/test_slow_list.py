import re

from tests.support.slow import SLOW, TESTS


def test_every_line_names_a_test_that_exists():
    """Or a slow test that is renamed would join the quick ones unnoticed."""

    def exists(line):
        file, _, name = line.partition("::")
        path = TESTS / file
        return path.is_file() and (not name or re.search(rf"(?m)^(def|class) {name}\b", path.read_text()))

    assert [line for line in SLOW if not exists(line)] == []
