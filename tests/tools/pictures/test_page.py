"""The page, in a real browser."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import dinfer
from dinfer.cli.main import app
from dinfer.tools.pictures import plan_to_html
from tests.measure.tuning import scripted
from tests.measure.tuning.scripted import Script, ScriptedBench
from tests.support.browser import browser, page  # noqa: F401
from tests.support.models import onnx_file
from tests.tools.pictures.plans import ODD_NAMES, chain_file, odd_plan, split_plan


@pytest.fixture
def show(page, tmp_path):  # noqa: F811
    def opened(plan, title="model.onnx"):
        (tmp_path / "plan.html").write_text(plan_to_html(plan, title), encoding="utf-8")
        page.goto((tmp_path / "plan.html").as_uri())
        return page

    return opened


def texts(tab, selector):
    return tab.locator(selector).all_text_contents()


def colours(tab, selector, style):
    return tab.locator(selector).evaluate_all("(all, key) => all.map(e => getComputedStyle(e)[key])", style)


def reasons_by_name(tab):
    return dict(zip(texts(tab, ".layer bdi"), texts(tab, ".layer .why"), strict=True))


def test_partitions_are_coloured_by_backend_and_boundaries_have_their_bytes(show, tmp_path):
    text = "(float[1, 256] x) => (float[1, 512] y) { a = Sin(x) b = Tanh(a) y = Concat<axis=1>(a, b) }"
    path = onnx_file(tmp_path, text)
    with dinfer.load(
        path, backends="mock,reference", keep_slivers=True, options={"mock.ops": "Sin,Concat"}
    ) as model:
        tab = show(model.plan)
    first, second, third = colours(tab, ".partition rect", "stroke")
    assert first == third != second
    assert sorted(texts(tab, ".boundary title")) == [
        f"Partition {ends}: 1 KiB in 1 tensor" for ends in ("0 to 1", "0 to 2", "1 to 2")
    ]
    assert texts(tab, ".bytes") == ["1 KiB"] * 3
    assert texts(tab, "#figures dd") == ["3", "3", "2", "0 B", "3 KiB"]
    assert tab.requested == [tab.url]

    tab.locator(".partition").nth(2).press("Enter")
    assert texts(tab, ".group h3") == ["Partition 2 on mock"]
    tab.get_by_role("button", name="partition 1", exact=True).click()
    assert texts(tab, ".layer .why") == ["Not mockit supports only Sin,Concat"]


def test_each_layer_says_why_it_is_there(show, tmp_path):
    text = """(float[2, 2] x) => (int8[1, 2, 2] y) {
        [first] a = Sin(x)
        [reshape] b = Reshape(a, flat)
        [again] c = Reshape(b, square)
        [unpack] weights = DequantizeLinear(packed, scale)
        [product] d = MatMul(c, weights)
        [pack] y = QuantizeLinear(d, scale, zero)
    }"""
    numbers = {"packed": np.ones((2, 2), np.int8), "scale": np.float32(0.5), "zero": np.int8(0)}
    path = onnx_file(tmp_path, text, flat=[4], square=[1, 2, 2], **numbers)
    with dinfer.load(
        path, backends="mock,reference", keep_slivers=True, options={"mock.ops": "Sin,MatMul"}
    ) as model:
        reasons = reasons_by_name(show(model.plan))
    assert reasons["first"] == "First choice"
    assert reasons["again"] == "Not mockit supports only Sin,MatMulRewrittenmade from 2 layers of the model"
    assert reasons["unpack"].startswith("Carried")
    assert reasons["product"].startswith("Not mockit must stay with 'pack'")
    assert reasons["product"].endswith("Bondedby a quantize/dequantize group")


def test_what_was_measured_is_shown(show, tmp_path):
    chain = scripted.chain_file(tmp_path)
    assert not show(ScriptedBench().plan(chain, "onnxruntime")).locator("#measured").is_visible()
    tab = show(ScriptedBench(npu=Script(0.1, errors={7: 0.01})).plan(chain))
    rows = texts(tab, "#findings .choice")
    assert rows[0].startswith("This plan · predicted, ")
    assert rows[2] == "npu > onnxruntime · every layer · Chosen.1.71 ms"
    assert any(row.startswith("npu · the layer 't7' · Less accurate") for row in rows)


def test_a_hint_is_a_reason(show):
    net = dinfer.Network()
    x = net.input("x", (2,))
    net.output(net.add(x, x, name="total", hint="npu"))
    with dinfer.load(net, backends="reference,npu=mock") as model:
        assert reasons_by_name(show(model.plan))["total"].startswith("Hintedto npu")


def test_names_stay_text(show, tmp_path):
    tab = show(odd_plan(tmp_path), title=ODD_NAMES[0])
    escaped = "bell\\u{7} line\\u{a} escape\\u{1b}[31m reversed\\u{202e}"
    shown = [name if name.isprintable() else escaped for name in ODD_NAMES]
    assert texts(tab, ".layer bdi") == shown
    assert (texts(tab, "h1"), tab.title()) == ([ODD_NAMES[0]], f"{ODD_NAMES[0]} · dinfer plan")
    for name in shown:
        tab.get_by_label("Filter layers").fill(name)
        assert name in texts(tab, ".layer bdi")
    assert (tab.locator("script").count(), tab.locator("img").count()) == (2, 0)
    assert tab.evaluate("window.attacked") is None


def test_the_policy_forbids_the_network_and_markup(show, tmp_path):
    tab = show(split_plan(chain_file(tmp_path, ["Sin"])))
    attempt = """async (action) => {
        const violated = new Promise(done => addEventListener("securitypolicyviolation", done, {once: true}));
        try { action === "fetch" ? await fetch("data:,") : document.body.innerHTML = "<p>" } catch {}
        return (await violated).effectiveDirective;
    }"""
    assert tab.evaluate(attempt, "fetch") == "connect-src"
    assert tab.evaluate(attempt, "markup") == "require-trusted-types-for"
    tab.problems.clear()


def test_2000_layers_in_200_partitions(show, tmp_path):
    tab = show(split_plan(chain_file(tmp_path, (["Sin"] * 10 + ["Tanh"] * 10) * 100)))
    assert texts(tab, "#figures dd")[:2] == ["2,000", "200"]
    assert (len(texts(tab, ".bytes")), tab.locator(".layer").count()) == (199, 200)
    overflowing = """() => [...document.querySelectorAll(".partition")].filter(box =>
        box.getBBox().width > box.querySelector("rect").getBBox().width).length"""
    assert tab.evaluate(overflowing) == 0

    tab.locator("#ribbon span").nth(151).click()
    assert texts(tab, ".layer bdi") == [f"block151/tanh{index}" for index in range(1510, 1520)]
    assert 0 < tab.locator(".partition[aria-pressed=true]").bounding_box()["x"] < 1300

    tab.get_by_title("Remove this filter").click()
    tab.locator("#reasons").get_by_role("button", name="Not mock").click()
    assert texts(tab, "#count") == ["1,000 of 2,000"]
    tab.get_by_role("button", name="Show more").click()
    tab.get_by_role("button", name="Show more").click()
    assert tab.locator(".layer").count() == 1000

    tab.get_by_label("Filter layers").fill("TANH 1999")
    tab.locator("summary").click()
    assert "block199/tanh1998 float32 [1, 256]" in tab.locator(".layer .facts").text_content()
    tab.set_viewport_size({"width": 420, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 420


def test_light_and_dark(show, tmp_path):
    tab = show(split_plan(chain_file(tmp_path, ["Sin", "Tanh"])))

    def ink_over_ground(scheme):
        tab.emulate_media(color_scheme=scheme)
        ink, ground = (colours(tab, "body", style)[0] for style in ("color", "backgroundColor"))
        return sum(json.loads(f"[{ink[4:-1]}]")) - sum(json.loads(f"[{ground[4:-1]}]"))

    assert ink_over_ground("light") < -500
    assert ink_over_ground("dark") > 500


def test_a_model_with_no_layers(show, tmp_path):
    with dinfer.load(onnx_file(tmp_path, "(float[1] x) => (float[1] x) {}")) as model:
        assert texts(show(model.plan), "#figures dd")[:2] == ["0", "0"]


def test_the_command_writes_both_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = chain_file(tmp_path, ["Sin"])
    done = CliRunner().invoke(app, ["plan", str(path), "-v", "--html", "page.html", "--json"])
    assert json.loads(done.stdout)["partitions"]
    assert (tmp_path / "chain.dot").read_text().startswith("digraph")
    assert '"title":"chain.onnx"' in (tmp_path / "page.html").read_text()

    before = path.read_bytes()
    assert "overwrite a model" in str(
        CliRunner().invoke(app, ["plan", str(path), "--html", path.name]).exception
    )
    assert path.read_bytes() == before
    assert "absent/a.dot" in str(
        CliRunner().invoke(app, ["plan", str(path), "--dot", "absent/a.dot"]).exception
    )
