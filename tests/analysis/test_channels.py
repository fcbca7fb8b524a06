import json

import numpy as np
import pytest
import torch
from scipy import stats

import steerlens as sl
from steerlens.analysis.channels import rank_channels
from steerlens.fitting.extraction import labelled_activations
from tests import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_matches_plain_statistics_on_unequal_sides(tiny_model, few_pairs, family):
    model = tiny_model(family)
    pairs = sl.Pairs(few_pairs.positive, few_pairs.negative[:5], paired=False)
    texts = labelled_activations(model, pairs, layers=1).values[:, 0].double().numpy()
    plus, minus = texts[:12], texts[12:]
    value, std = plus.mean(0) - minus.mean(0), texts.std(0, ddof=1)
    within = np.sqrt((11 * plus.var(0, ddof=1) + 4 * minus.var(0, ddof=1)) / 15)
    with sl.attach(model, tiny.vector(0)):
        result = sl.rogue_channels(model, pairs)
    rows, summary = result.table.query("layer == 1"), result.summary().iloc[1]
    for column, expected in {"value": value, "std": std, "within_class_std": within}.items():
        np.testing.assert_allclose(rows[column], expected, atol=1e-6)
    assert rows["std_rank"].tolist() == stats.rankdata(-std).tolist()
    assert summary.rho == pytest.approx(stats.spearmanr(abs(value), std).statistic)
    assert summary.rho_within == pytest.approx(stats.spearmanr(abs(value), within).statistic)
    assert summary.rho_low < summary.rho < summary.rho_high
    assert summary.energy == pytest.approx(np.sort(value**2)[-4:].sum() / (value @ value))


def test_overlap_counts_shared_top_coordinates(tiny_model, few_pairs):
    vectors = sl.extract(tiny_model(), few_pairs)
    first, last = (vectors[block].top_k(10).values != 0 for block in (0, 2))
    overlap = sl.rogue_channels(tiny_model(), few_pairs, layers=[0, 2]).overlap(10)
    share = int((first & last).sum()) / 10
    assert overlap.to_dict() == {0: {0: 1, 2: share}, 2: {0: share, 2: 1}}


def test_half_precision(few_pairs):
    half, full = (
        sl.rogue_channels(tiny.build("gpt2", dtype), few_pairs).table["std"]
        for dtype in (torch.float16, torch.float32)
    )
    np.testing.assert_allclose(half, full, rtol=0.05)


def test_bad_requests(tiny_model, few_pairs):
    result = sl.rogue_channels(tiny_model(), few_pairs, layers=1)
    with pytest.raises(sl.InputError, match=r"not measured. Choose from \[1\]"):
        result.plot(layer=2)
    with pytest.raises(sl.InputError, match="from 1 to 32"):
        result.summary(33)
    with pytest.raises(sl.InputError, match="three texts"):
        sl.rogue_channels(tiny_model(), sl.Pairs(["a ."], ["b ."]))


@pytest.mark.weights
def test_matches_the_published_blocks(study_activations, study_pairs, shared):
    result = rank_channels(study_activations, study_pairs)
    summary, top = result.summary(96), result.top(12)
    for block in json.loads((shared / "paper/blocks.json").read_text())[6:]:
        rows, row = top[top["layer"] == block["block"]], summary.iloc[block["block"]]
        assert rows["channel"].tolist() == block["top12"]
        assert rows["std_rank"].tolist() == block["top12_std_rank"]
        assert row.rho == pytest.approx(block["spearman_abs_vs_std"], abs=1e-4)
        assert row.energy == pytest.approx(block["energy_top96"], abs=1e-4)
    assert summary["rho_within"][9] == pytest.approx(0.19, abs=0.005)
