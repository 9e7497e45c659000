"""A real browser. A test module imports both fixtures, `browser` and `page`."""

import os
import shutil

import pytest

# Without these, Chromium calls its makers at every start.
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def require_program(*names):
    """The path of the first one that is installed. CI must have one."""
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{names[0]} is not on PATH")
    return path


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop in this thread, so it must end before other modules' tests start."""
    chromium = require_program("chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A Playwright page. Its `problems` are script errors and policy violations, and any left fails the test.

    Its `requested` has every URL that it asked for.
    """
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        opened = context.new_page()
        opened.problems, opened.requested = [], []
        opened.on("pageerror", lambda error: opened.problems.append(str(error)))
        opened.on("console", lambda message: message.type == "error" and opened.problems.append(message.text))
        opened.on("request", lambda request: opened.requested.append(request.url))
        yield opened
        assert opened.problems == []
