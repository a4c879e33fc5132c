"""The HTML report, in a real browser."""

import onnx
import pytest

import cnnx
from tests.verification.model_builders import save_mutated_copy, save_text_graph, scale_kernel
from tests.verification.test_onnx_source import CONVS, KERNELS

MARKUP = "\"'></title></svg><script>document.title='run'<img src=x onerror=alert(1)>{{7*7}}"


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that verifies a file and opens its HTML report, which must make no requests."""
    context, requests = browser.new_context(offline=True), []
    context.on("request", lambda request: requests.append(request.url))

    def open_page(*files):
        report = cnnx.verify(*files, report=tmp_path / "r.html")
        page = context.new_page()
        page.goto((tmp_path / "r.html").as_uri())
        return report, page

    yield open_page
    context.close()
    assert requests == [(tmp_path / "r.html").as_uri()]


@pytest.fixture
def correct_path(tmp_path):
    return save_text_graph(tmp_path / "right.onnx", CONVS, **KERNELS)


def test_shows_mismatch_location_and_errors(open_report, correct_path, tmp_path):
    report, page = open_report(
        save_mutated_copy(correct_path, tmp_path / "wrong.onnx", "b/Conv", scale_kernel),
        correct_path,
    )
    assert page.inner_text("#verdict") == report.verdict
    assert report.first_mismatch.pattern in page.inner_text("#mismatch")
    for error in report.first_mismatch.max_absolute_error, report.first_mismatch.max_relative_error:
        assert f"{error:.1e}" in page.inner_text("#mismatch")
        assert f"{error:.1e}" in page.inner_text("#layers tr.bad")
    assert page.locator("#heat-map svg").first.locator("rect").count() == 12 * 12
    heights = [dot.bounding_box()["y"] for dot in page.locator("#plot circle").all()]
    assert (len(heights), heights.index(min(heights))) == (5, 2)
    page.locator("#plot circle").nth(2).click()
    assert page.inner_text("#layers tr:target").split()[::7] == ["b", "failed"]


@pytest.mark.parametrize("has_source", [True, False])
def test_shows_pass_within_narrow_viewport(open_report, correct_path, has_source):
    _, page = open_report(correct_path, correct_path if has_source else None)
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.inner_text("h1 b") == "Verified"
    assert page.locator("#mismatch").count() == 0
    assert page.locator("#layers tbody tr").count() == 5 * has_source
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_escapes_names(open_report, correct_path, tmp_path):
    model = onnx.load(correct_path)
    model.graph.node[2].name = f"{MARKUP}/Conv"
    model.graph.input[0].name = model.graph.node[0].input[0] = MARKUP
    onnx.save(model, correct_path)
    faulty_path = save_mutated_copy(
        correct_path, tmp_path / "<b>.onnx", f"{MARKUP}/Conv", scale_kernel
    )
    _, page = open_report(faulty_path, correct_path)
    assert page.locator("script, img").count() == 0
    assert page.title().endswith("<b>.onnx")
    for selector in ("#mismatch", "#layers", "#basis"):
        assert MARKUP in page.inner_text(selector)
