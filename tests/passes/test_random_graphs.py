"""Tests that the full pipeline preserves the outputs of randomly generated graphs."""

import pytest

from tools.cases.random_graphs import check_random_graph


@pytest.mark.parametrize("seed", range(50))
def test_preserves_outputs_of_random_graph(seed):
    check_random_graph(seed)
