"""Printing. Names come from models and servers, so they are shown as text, never as markup or escapes."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dinfer.formatting import printable


def print_json(value: Any, one_line: bool = False) -> None:
    print(json.dumps(value, indent=None if one_line else 2), flush=True)


def print_line(text: str = "") -> None:
    print(printable(text), flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 200)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


@contextlib.contextmanager
def showing_progress(of: str = "dinfer") -> Iterator[None]:
    """Shows dinfer's log on stderr: as a spinner on a terminal, and otherwise line by line."""
    console = Console(stderr=True)
    spinner = console.status("")

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            text = printable(record.getMessage())
            # A download draws its own bar while the model is read.
            if console.is_terminal and record.levelno == logging.INFO and not text.startswith("Reading"):
                spinner.update(Text(text))
                spinner.start()
            else:
                print(text, file=sys.stderr, flush=True)

    logger, handler = logging.getLogger(of), Handler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        spinner.stop()
