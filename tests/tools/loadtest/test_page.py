from tests.support.browser import browser, page  # noqa: F401
from tests.support.command import command
from tests.tools.loadtest.runs import made_up_report, made_up_step

MARKUP = '</title><img src="x"><script>document.write(1)</script>&amp;'


def test_the_page_stands_alone_and_shows_text_as_text(page, tmp_path):  # noqa: F811
    steps = made_up_step([1, 2, 3] * 50), made_up_step([20] * 300, start=11, errors=[(MARKUP, MARKUP)])
    report, html = tmp_path / "report.json", tmp_path / "report.html"
    report.write_text(made_up_report(*steps, levels=(1, 8), model=MARKUP, url=MARKUP, inputs=(MARKUP,)))
    assert command(f"loadtest --merge {report} --html {html} --max-p99-ms 10").status == 1
    page.goto(html.as_uri())
    assert page.requested == [html.as_uri()]
    assert page.locator("img, script").count() == 0
    assert page.inner_text("h1") == MARKUP
    assert page.locator("#errors td").all_inner_texts() == [MARKUP, "1", MARKUP]
    assert page.locator("#steps tr:last-child td").all_inner_texts()[:5] == ["8", "301", "1", "30.0", "20.0"]
    assert "over the limit of 10 ms" in page.inner_text(".failure")
    widths = page.eval_on_selector_all(
        "figure", "all => all.map(f => f.querySelector('polyline').getBBox().width)"
    )
    assert len(widths) == 5
    assert min(widths) > 50
