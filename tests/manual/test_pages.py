"""What every page refers to exists."""

import re
from urllib.parse import urlsplit

import pytest
import typer

from dinfer.cli.main import app
from tests.manual.pages import PAGES, anchors, fences, links, tokens
from tests.support.processes import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_every_link_within_the_project_leads_somewhere(page):
    broken = []
    for link in links(page):
        if not (parts := urlsplit(link)).scheme:
            target = page.parent / parts.path if parts.path else page
            if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
                broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page_and_a_page_to_every_image():
    def targets(*pages):
        return {(page.parent / urlsplit(link).path).resolve() for page in pages for link in links(page)}

    assert set(ROOT.glob("docs/**/*.md")) - targets(ROOT / "README.md") == set()
    assert set(ROOT.glob("docs/images/*")) - targets(*PAGES) == set()


def test_every_page_that_the_code_names_exists():
    folders = ("benchmarks", "core/src", "dinfer", "examples", "k8s", "protos", "scripts", "tests", "workers")
    kinds = (".py", ".rs", ".yaml", ".proto", ".sh")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in kinds]
    named = {
        name
        for path in (ROOT / "Makefile", *files)
        for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_every_command_that_is_shown_takes_its_flags(page):
    commands = typer.main.get_command(app).commands
    code = [text.replace("\\\n", " ") for language, text in fences(page) if language == "sh"]
    code += [token.content for token in tokens(page) if token.type == "code_inline"]
    unknown = []
    for name, rest in re.findall(r"(?m)(?:^|\| |\()dinfer ([a-z]+)([^|#\n]*)", "\n".join(code)):
        known = {"--help", *(flag for each in commands[name].params for flag in each.opts)}
        unknown += [(name, flag) for flag in re.findall(r" (--?[a-zA-Z][\w-]*)", rest) if flag not in known]
    assert unknown == []
