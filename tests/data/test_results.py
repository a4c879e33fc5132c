import numpy as np

import cnnx
from tests.model_builders import save_identity_model


def test_repr_shows_sample_count_and_output_shapes(tmp_path):
    (results,) = cnnx.Stream(save_identity_model(tmp_path, "N, 5"), np.zeros((3, 5)), batch=3)
    assert repr(results) == "<Results of 3 samples; y: [3, 5]>"
