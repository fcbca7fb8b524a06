import numpy as np
import pytest

import steerlens as sl
from tests import tiny


def test_the_map_is_centred_on_zero_with_the_mlps_beside_the_heads(tiny_model, few_pairs):
    result = sl.writers(tiny_model("llama"), tiny.vector(2), few_pairs)
    (image,), values = result.plot().axes[0].images, result.table["contribution"]
    grid = image.get_array()
    assert grid.shape == (3, 6)
    assert (grid[1, 3], grid[2, 5]) == (values["head 1.3"], values["mlp 2"])
    assert grid.mask[:, 4].all()
    assert image.get_clim() == pytest.approx(np.abs(grid).max() * np.array([-1, 1]))


def test_a_model_without_heads_gets_the_column_that_it_has(tiny_model, few_pairs):
    ax = sl.writers(tiny_model("mamba"), tiny.vector(2), few_pairs).plot().axes[0]
    assert ax.images[0].get_array().shape == (3, 1)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["other"]


def test_a_concepts_name_stays_text(tiny_model, few_pairs):
    result = sl.writers(tiny_model(), tiny.vector().replace(concept="<script>"), few_pairs)
    assert "&lt;script&gt;" in result._repr_html_()
