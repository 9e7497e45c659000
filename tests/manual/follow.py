"""Runs a page's commands in order, and compares what each prints with the text block after it.

It is a program, so that it can have a network of its own, where the usual ports are free.
"""

import contextlib
import itertools
import math
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.manual.pages import fences
from tests.support.processes import wait_until

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"
VALUE = re.compile(r"-?\d\.\d{6,}")  # of a tensor, where any other fraction is a time or a size


def shows(printed, shown, exact_counts=True):
    """`...` stands for anything. Spaces may differ, and so may times and shares of a time."""
    parts = re.split(rf"(\.\.\.|\s+|─+|{NUMBER}%?)", shown.strip())
    values = [float(part) for part in parts if VALUE.fullmatch(part)]

    def pattern(part):
        if VALUE.fullmatch(part):
            return f"({NUMBER})"
        if re.fullmatch(f"{NUMBER}%", part):
            return f"{NUMBER}%"
        if re.fullmatch(NUMBER, part) and ("." in part or not exact_counts):
            return NUMBER
        return (
            ".*?" if part == "..." else r"\s*" if part.isspace() else "─+" if "─" in part else re.escape(part)
        )

    found = re.search("".join(map(pattern, parts)), printed, re.DOTALL)
    pairs = zip(map(float, found.groups()), values, strict=True) if found else ()
    return bool(found) and all(math.isclose(*pair, abs_tol=1e-4) for pair in pairs)


@contextlib.contextmanager
def server(script, shown):
    with (
        tempfile.NamedTemporaryFile("r") as log,
        subprocess.Popen(["bash", "-ec", script], stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(lambda: shows(Path(log.name).read_text(), shown) or process.poll() is not None, 120)
            assert process.poll() is None
            yield
        except AssertionError:
            print("The server printed:", Path(log.name).read_text())
            raise
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def follow(page):
    variables, count = "", 0
    with contextlib.ExitStack() as first_terminal:
        for (language, code), (after, shown) in itertools.pairwise([*fences(page), ("", "")]):
            if language == "text" or code.startswith("make install"):  # the tests run in what that made
                continue
            assert after == "text", f"No output is shown for:\n{code}"
            count += 1
            if code.startswith("dinfer serve"):
                first_terminal.close()
                first_terminal.enter_context(server(f"{variables}exec {code}", shown))
                continue
            line = ["bash", "-ec", variables + code] if language == "sh" else ["python", "-c", code]
            result = subprocess.run(line, capture_output=True, text=True, timeout=100)
            report = f"{code}\nprinted\n{result.stdout}{result.stderr}"
            assert result.returncode == 0, report
            assert shows(result.stdout, shown, exact_counts="dinfer loadtest" not in code), report
            variables += "".join(re.findall(r"(?m)^[A-Z]+=[^$\n]+\n", code))
    print(f"Followed {count} steps.")


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
