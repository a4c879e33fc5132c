import numpy as np
import pytest

import cnnx
from tests.evaluation.datasets import save_color_classifier, save_color_directory, save_score_model

MARKUP = "\"><img src=x onerror='document.title=1'>&amp;"


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that evaluates models and opens the HTML report, which must make no requests."""
    context, requests = browser.new_context(offline=True), []
    context.on("request", lambda request: requests.append(request.url))

    def open_page(*arguments, **options):
        cnnx.evaluate(*arguments, report=tmp_path / "r.html", **options)
        page = context.new_page()
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_page
    context.close()
    assert requests == [(tmp_path / "r.html").as_uri()]


def test_shows_confusions_thumbnails_and_escaped_names(open_report, tmp_path):
    data = save_color_directory(tmp_path / "data")
    (data / "green").rename(data / f"green{MARKUP}")
    models = [save_color_classifier(tmp_path / f"{MARKUP}.onnx")]
    models.append(save_color_classifier(tmp_path / "swapped.onnx", (1, 2, 0)))
    page = open_report(models, data, min_accuracy=80)
    assert "swapped.onnx (30.00%)" in page.locator("header.bad").inner_text()
    assert MARKUP in page.title() and MARKUP in page.locator("#classes").inner_text()
    cells = page.locator(".matrix").first.locator("td").all_inner_texts()
    assert cells == ["3", "", "", "", "3", "1", "", "", "3"]
    assert "wrong.png" in page.locator(".errors").first.inner_text()
    assert page.locator("#disagreements figure").count() == 6
    sizes = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert sizes == [12] * (6 + 1 + 7)
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_large_matrix_shows_the_most_confused_classes(open_report, tmp_path):
    labels = np.r_[0:300, 298, 298]
    scores = np.eye(300, dtype="float32")[np.r_[0:300, 299, 299]]
    page = open_report(save_score_model(tmp_path / "m.onnx", 300), scores, labels)
    assert page.locator(".matrix td").count() == 24 * 24
    assert page.locator("td[title^='298 predicted as 299']").inner_text() == "2"


@pytest.mark.parametrize("metric", ["RMSE", "Mean IoU"])
def test_shows_array_samples_of_other_tasks(metric, open_report, tmp_path):
    images = np.random.default_rng(0).normal(size=(3, 8, 9, 3))
    labels = -images if metric == "RMSE" else images.argmin(-1)
    page = open_report(save_score_model(tmp_path / "m.onnx", "8, 9, 3"), images, labels)
    assert metric in page.locator("#models").inner_text()
    assert page.eval_on_selector_all("img", "xs => xs.map(x => x.naturalWidth)") == [9] * 3
