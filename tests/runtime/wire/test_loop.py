"""The event loop that a process's synchronous code shares."""

import sys

from tests.support.processes import run

# In a process of its own, since only the first calls can race. A loop is slow to make, so that they do.
FIRST_CALLS = """
import asyncio, time, uvloop
from concurrent.futures import ThreadPoolExecutor
from dinfer.runtime.wire.loop import run_on_loop

make = uvloop.new_event_loop
uvloop.new_event_loop = lambda: time.sleep(0.1) or make()

async def which():
    return asyncio.get_running_loop()

with ThreadPoolExecutor(4) as pool:
    print(len(set(pool.map(lambda _: run_on_loop(which()), range(4)))))
"""


def test_threads_that_come_at_once_get_one_loop():
    result = run("-c", FIRST_CALLS, command=sys.executable)
    assert result.stdout == "1\n", result.stderr
