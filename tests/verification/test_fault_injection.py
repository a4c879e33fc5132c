"""Every kind of fault is detected and localized, in cnnx's file and in tf2onnx's."""

import numpy as np
import onnx_ir as ir
import pytest

from tools.fault_injection import detection_rate, models, mutations

PATTERNS = {
    "largest weight off by 1%": "only in channel ",
    "kernel rounded to fp16": "float16",
    "kernel scaled by 1.0005": "1.0005 times",
    "swapped filters": "channels",
    "dropped bias": "wrong bias",
    "BatchNorm epsilon": "epsilon",
    "shifted padding": "shifted by one pixel",
    "count_include_pad": "border pixels",
    "flatten order": "layout",
    "activation's slope": "slope",
    "logit offset": "off by +0.5",
}


@pytest.fixture(scope="module")
def target():
    return next(target for target in models.create_zoo_targets() if target.name == "pooling")


@pytest.fixture(scope="module")
def files(target):
    return {exporter: (model, content) for exporter, model, content in target.iterate_exports()}


@pytest.mark.parametrize("exporter", ["cnnx", "Keras"])
def test_correct_file_passes_with_full_coverage(target, files, exporter):
    report = target.verify(*files[exporter], seed=1)
    assert report.passed
    assert report.coverage.checked == report.coverage.layers == 14
    assert "14 of 14 layers (100%)" in report.verdict


@pytest.mark.parametrize("exporter", ["cnnx", "Keras"])
@pytest.mark.parametrize("fault", PATTERNS)
def test_fault_is_localized_to_its_layer(target, files, exporter, fault):
    model, content = files[exporter]
    sites = mutations.select_fault_sites(
        fault, detection_rate.DetectionHarness(target, model, content).layer_map
    )
    site = sites[len(sites) // 2]
    faulty = mutations.inject_fault(model, site)
    report = target.verify(faulty, ir.to_proto(faulty).SerializeToString())

    mismatch = report.first_mismatch
    assert site.layer in mismatch.layers
    assert len(mismatch.layers) <= 2
    assert PATTERNS[fault] in mismatch.pattern
    assert [check for check in report.stretches if not check.passed] == [mismatch]
    assert np.max(mismatch.heat_map.cells) > 8


BOUNDARY_CASES = [
    ("text_classifier", "dropped mask"),
    ("masked_sensor", "dropped mask"),
    ("masked_sensor", "dropped saturation bound"),
    ("tabular", "table row off by 1%"),
    ("tabular", "rare branch off by 1%"),
    ("dual_encoder", "dynamic size"),
]


def test_every_fault_is_tested():
    assert {*PATTERNS, *(fault for _, fault in BOUNDARY_CASES)} == {*mutations.FAULTS}


@pytest.mark.parametrize(("network", "fault"), BOUNDARY_CASES)
def test_boundary_fault_is_localized(network, fault):
    target = next(target for target in models.create_zoo_targets() if target.name == network)
    for _, model, content in target.iterate_exports():
        harness = detection_rate.DetectionHarness(target, model, content)
        outcomes = [
            o for _, site, o, _ in harness.iterate_outcomes([fault]) if site and "injected" in o
        ]
        assert outcomes
        assert all(outcome["localized"] for outcome in outcomes)
