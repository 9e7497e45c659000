import threading
from collections.abc import Callable


def in_background(name: str, work: Callable[[], object]) -> threading.Thread:
    """On a thread that does not keep the process from ending, as those of an executor would."""
    thread = threading.Thread(target=work, name=f"dinfer-{name}", daemon=True)
    thread.start()
    return thread
