"""Probes of more than two classes, of numbers, of a few coordinates and of single heads."""

import re
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.fitting.probing import validation
from steerlens.fitting.probing.by_block import recipe_for
from steerlens.models import adapt
from tests import made_up, naive, tiny

pytestmark = pytest.mark.filterwarnings("error::steerlens.SteerlensWarning")

ENDINGS = ["good", "bad", "very"]
STARTS = sl.builtin_prompts()[:45]
THREE = sl.Labelled([f"{s} {ENDINGS[n % 3]} ." for n, s in enumerate(STARTS)], ENDINGS * 15)
LENGTHS = sl.Labelled(THREE.texts, map(len, THREE.texts), kind="numbers")


def planted(kind, count=300, width=12, signal=1.0, seed=0):
    """Unequal classes, or numbers, in the first coordinates. A noisy word gives them away too."""
    rng = np.random.default_rng(seed)
    if kind == "numbers":
        labels = rng.normal(size=count)
        means = np.outer(labels, [1, 0.5])
    else:
        shares = np.arange(1, kind + 1)
        labels = rng.permutation(np.arange(count) % shares.sum())
        labels = np.searchsorted(shares.cumsum(), labels, "right")
        means = 1.5 * np.eye(kind)[labels]
    features = rng.normal(size=(count, width))
    features[:, : means.shape[1]] += signal * means
    words = np.round(signal * labels + rng.normal(size=count) / 2).astype(int)
    texts = [f"text{n} word{word}" for n, word in enumerate(words)]
    data = sl.Labelled(texts, labels, kind="numbers" if kind == "numbers" else "classes")
    return data, (features * rng.lognormal(0, 2, width) + 10).astype(np.float32).astype(float)


def folds_of(data, **options):
    return validation.Validation(data, made_up.readings(data), recipe_for(data, 99, **options), 0)


def pipeline(data, k=None, penalty=1.0):
    if data.classes is None:
        return make_pipeline(
            StandardScaler(), SelectKBest(f_regression, k=k or "all"), Ridge(penalty)
        )
    last = LogisticRegression(C=1 / penalty, class_weight="balanced", max_iter=2000)
    return make_pipeline(StandardScaler(), SelectKBest(f_classif, k=k or "all"), last)


def held_out(estimator, features, targets, folds):
    splits = [tuple(map(np.flatnonzero, fold)) for fold in folds]
    method = "predict_proba" if hasattr(estimator, "predict_proba") else "predict"
    return cross_val_predict(estimator, features, targets, cv=splits, method=method)


def sklearn_scores(targets, predicted):
    if predicted.ndim == 1:
        return {"r2": metrics.r2_score(targets, predicted)}
    codes = range(predicted.shape[1] == 2, predicted.shape[1])
    sides = [(targets == code, predicted[:, code]) for code in codes]
    curves = [metrics.roc_curve(*side, drop_intermediate=False) for side in sides]
    return {
        "accuracy": metrics.balanced_accuracy_score(targets, predicted.argmax(1)),
        "auroc": np.mean([metrics.roc_auc_score(*side) for side in sides]),
        "recall_at_1pct": np.mean([true[false <= 0.01].max() for false, true, _ in curves]),
    }


@pytest.mark.parametrize("kind", [2, 4, "numbers"])
@pytest.mark.parametrize("k", [None, [1, 3]])
def test_scores_are_a_scikit_learn_pipelines_on_the_same_folds(kind, k):
    data, features = planted(kind)
    result, plan = made_up.probed(data, features, k=k, penalty=3), folds_of(data, penalty=3)
    words = CountVectorizer(binary=True, analyzer=lambda text: [*text.split(), "."])
    on_words = make_pipeline(words, pipeline(data)[-1])
    for (_, row), size in zip(result.table.iterrows(), k or [None], strict=True):
        for prefix, estimator, inputs, targets in [
            ("", pipeline(data, size, 3), features, data.targets),
            ("control_", pipeline(data, size, 3), features, plan.control_targets),
            ("words_", on_words, list(data.texts), data.targets),
        ]:
            predicted = held_out(estimator, inputs, targets, plan.folds)
            for name, score in sklearn_scores(targets, predicted).items():
                assert row[prefix + name] == pytest.approx(
                    score, abs=1e-4 if prefix == "words_" else 1e-9
                )
                assert row[f"{name}_low"] <= row[name] <= row[f"{name}_high"]


@pytest.mark.parametrize("kind", [3, "numbers"])
def test_the_penalty_is_chosen_within_each_fold(kind):
    data, features = planted(kind, count=120, width=40, signal=0.8)
    penalties, targets = [0.3, 10, 30, 1000], data.targets
    plan, predicted, chosen = folds_of(data, penalty=penalties), None, []

    def loss(penalty, train, inner):
        found = held_out(pipeline(data, 20, penalty), features[train], targets[train], inner)
        if kind == "numbers":
            return metrics.mean_squared_error(targets[train], found)
        weights = 1 / np.bincount(targets[train])[targets[train]]
        return metrics.log_loss(targets[train], found, sample_weight=weights)

    for train, inner in zip(plan.training_sets, plan.inner, strict=True):
        chosen.append(min(penalties, key=lambda penalty: loss(penalty, train, inner)))
        fitted = clone(pipeline(data, 20, chosen[-1])).fit(features[train], targets[train])
        found = (fitted.predict if kind == "numbers" else fitted.predict_proba)(features)
        predicted = found if predicted is None else predicted
        predicted[~train] = found[~train]
    row = made_up.probed(data, features, k=20, penalty=penalties).table.iloc[0]
    assert 0.3 < row["penalty"] == chosen[-1] < 1000
    for name, score in sklearn_scores(targets, predicted).items():
        assert row[name] == pytest.approx(score)


@pytest.mark.parametrize(("kind", "name", "chance"), [(3, "accuracy", 1 / 3), ("numbers", "r2", 0)])
def test_choosing_coordinates_and_a_penalty_finds_nothing_in_noise(kind, name, chance):
    """Chosen on all the texts, 10 of these 500 coordinates would look like a strong signal."""
    rows = []
    for seed in range(5):
        data, features = planted(kind, count=90, width=500, signal=0, seed=seed)
        rows.append(made_up.probed(data, features, k=10, penalty=[1, 100]).table.iloc[0])
    assert np.mean([row[name] for row in rows]) < chance + 0.05
    assert all(row[f"{name}_low"] < chance for row in rows)
    leaky = SelectKBest(pipeline(data)[1].score_func).fit_transform(features, data.targets)
    assert made_up.probed(data, leaky).table[f"{name}_low"][0] > chance


def test_the_confusion_matrix():
    data, features = planted(4)
    plan, found = folds_of(data), made_up.probed(data, features).confusion(0)
    for name, targets in (("share", data.targets), ("control", plan.control_targets)):
        predicted = held_out(pipeline(data), features, targets, plan.folds).argmax(1)
        expected = metrics.confusion_matrix(targets, predicted, normalize="true")
        assert found[name].to_numpy() == pytest.approx(expected)
    assert ((found["low"] <= found["share"]) & (found["share"] < found["high"])).all(axis=None)


def test_each_fold_has_its_share_of_every_class():
    data, _ = planted(4, count=100)
    for fold in folds_of(data).folds:
        assert np.bincount(data.targets[fold.test]).tolist() == [2, 4, 6, 8]


def test_fits_side_by_side_give_the_same_table(monkeypatch):
    data, features = planted(3)
    alone = made_up.probed(data, features).table
    monkeypatch.setattr(validation, "_SMALL_FIT", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert made_up.probed(data, features).table.equals(alone)


@pytest.fixture(scope="module")
def three(tiny_model):
    return sl.probe(tiny_model("llama"), THREE)


def read(texts, model, layer=1, site="resid_post"):
    plain, rows = tiny.reference("llama"), encode(adapt(model), texts)
    last = [naive.activations(plain, ids, layer, site)[-1].flatten() for ids in rows]
    return torch.stack(last).detach().double().numpy()


def test_a_kept_probe_of_three_classes(tiny_model, three, tmp_path):
    model = tiny_model("llama")
    three[1].save(tmp_path / "probe.safetensors")
    kept, x = sl.load_probe(tmp_path / "probe.safetensors"), read(THREE.texts, model)
    assert kept == three[1]
    fitted, predicted = pipeline(THREE).fit(x, THREE.labels), kept.predict(model, tiny.PROMPTS[:2])
    assert list(predicted.columns) == list(fitted.classes_)
    expected = fitted.predict_proba(read(tiny.PROMPTS[:2], model))
    assert predicted.to_numpy() == pytest.approx(expected, abs=1e-3)
    for label, weights in zip(fitted.classes_, fitted[-1].coef_, strict=True):
        vector = three.vectors[label][1]
        assert vector.cosine(sl.SteeringVector(weights / fitted[0].scale_, 1)) > 0.9999
        assert vector.norm == pytest.approx(sl.extract(model, THREE.pairs(label))[1].norm, rel=1e-4)
    two = sl.Labelled(THREE.texts[:8], ["VERY", "Good"] * 4)  # Its codes are not the probe's.
    hits = fitted.predict(x[:8]) == ["very", "good"] * 4
    assert kept.score(model, two).estimate == pytest.approx(hits.mean())


def test_when_tests_for_one_class(tiny_model, three, tmp_path):
    model, vec, prompts = tiny_model("llama"), tiny.vector(0), [*THREE.texts[:6], *STARTS[:20]]
    verdicts = three[1].predict(model, prompts).idxmax(axis="columns")
    plain = sl.activations(model, prompts)[2]
    for label in ENDINGS:
        sl.Intervention(vec, when=three[1][label.upper()]).save(tmp_path / label)
        steered = sl.activations(model, prompts, steering=sl.load_intervention(tmp_path / label))
        assert ((steered[2] - plain).norm(dim=1) > 1e-3).tolist() == list(verdicts == label)


def test_a_kept_probe_of_numbers(tiny_model, tmp_path):
    model = tiny_model("llama")
    result = sl.probe(model, LENGTHS, layers=1, k=5)
    result[1].save(tmp_path / "probe.safetensors")
    kept, x = sl.load_probe(tmp_path / "probe.safetensors"), read(THREE.texts, model)
    fitted = pipeline(LENGTHS, 5, result.table["penalty"][0]).fit(x, LENGTHS.targets)
    assert kept.predict(model, LENGTHS) == pytest.approx(fitted.predict(x), abs=1e-3)
    assert kept.score(model, LENGTHS).estimate == pytest.approx(
        fitted.score(x, LENGTHS.targets), abs=1e-4
    )
    assert np.flatnonzero(kept.vector).tolist() == fitted[1].get_support(True).tolist()
    pushed = sl.attach(model, kept.vector)
    with pushed:  # which predicting obeys, and scoring ignores
        assert (kept.predict(model, LENGTHS) > fitted.predict(x)).all()
        assert kept.score(model, LENGTHS).estimate == pytest.approx(
            fitted.score(x, LENGTHS.targets), abs=1e-4
        )
    table = sl.probe_transfer(model, {"a": LENGTHS, "b": LENGTHS}, 1)
    assert table["r2"][1] > table["r2"][0]


@pytest.fixture(scope="module")
def by_head(tiny_model):
    return sl.probe(tiny_model("llama"), THREE.pairs("good"), site="z", layers=[1, 2])


def test_each_head_has_its_own_probe(tiny_model, by_head):
    model, data = tiny_model("llama"), sl.Labelled.of(THREE.pairs("good"))
    x = read(data.texts, model, 2, "z")[:, 8:16]
    assert by_head.table[["layer", "head"]].to_numpy().tolist() == [
        [b, h] for b in (1, 2) for h in range(4)
    ]
    expected = pipeline(data).fit(x, data.targets).predict_proba(x)[:, 1]
    assert by_head[-1, 1].predict(model, data) == pytest.approx(expected, abs=1e-3)
    assert np.flatnonzero(by_head[2, 1].vector).tolist() == list(range(8, 16))
    alone = made_up.probed(data, x).table["auroc"][0]
    assert by_head.table["auroc"][5] == pytest.approx(alone)


def test_the_manuals_inference_time_intervention(tiny_model, few_pairs):
    """Each of the best heads moves by alpha deviations along its mean difference."""
    manual = (Path(__file__).parents[2] / "docs/reference/analyses.md").read_text()
    recipe = re.search(r"### Inference-time.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    model = tiny_model("llama")
    names = {"sl": sl, "model": model, "train": few_pairs}
    exec(recipe.replace("nlargest(48", "nlargest(3"), names)
    best = names["heads"].table.sort_values("accuracy", ascending=False, kind="stable")[:3]
    expected = np.zeros((tiny.LAYERS, 4, 8))
    for layer, head in zip(best["layer"], best["head"], strict=True):
        x = read(few_pairs.texts, model, layer, "z").reshape(24, 4, 8)[:, head]
        theta = x[:12].mean(0) - x[12:].mean(0)
        theta /= np.linalg.norm(theta)
        expected[layer, head] = 15 * (x @ theta).std(ddof=1) * theta
    found = np.zeros((tiny.LAYERS, 32))
    for edit in names["iti"].edits:
        assert (edit.operation.mode, edit.sites) == ("add", ("z",))
        found[edit.layers] += np.asarray(edit.operation.vector)
    assert found == pytest.approx(expected.reshape(-1, 32), abs=1e-3)


@pytest.mark.parametrize("pool", [[-1] * 45, sl.Tokens.where(lambda tokens: [len(tokens) - 1])])
def test_tokens_chosen_text_by_text_need_a_pool_on_new_texts(tiny_model, three, pool):
    model = tiny_model("llama")
    kept, usual = sl.probe(model, THREE, layers=1, pool=pool)[1], three[1]
    assert np.allclose(kept.predict(model, THREE), usual.predict(model, THREE), atol=1e-4)
    with pytest.raises(sl.InputError, match="Give pool="):
        kept.predict(model, STARTS)
    assert np.allclose(
        kept.predict(model, STARTS, pool=-1), usual.predict(model, STARTS), atol=1e-4
    )
    with pytest.raises(sl.InputError, match="cannot test new prompts"):
        kept["good"]


def test_each_figure_shows_its_table(tiny_model, three, by_head):
    curve = sl.probe(tiny_model("llama"), LENGTHS, layers=[0, 1], k=[1, 4], penalty=1)
    figures = [three.plot(), three.plot("confusion", 0), by_head.plot(), curve.plot()]
    by_block, confusion, heads, by_k = (figure.axes[0] for figure in figures)
    assert list(by_block.lines[0].get_ydata()) == list(three.table["accuracy"])
    assert by_block.lines[2].get_ydata()[0] == three.words["accuracy"].estimate
    assert np.array_equal(confusion.images[0].get_array(), three.confusion(0)["share"])
    assert heads.images[0].get_array().ravel().tolist() == list(by_head.table["accuracy"] - 0.5)
    assert list(by_k.lines[1].get_ydata()) == list(curve.table["r2"][2:])
    assert curve[1, 4].vector.k == 4
    for figure in figures:
        figure.savefig(BytesIO(), dpi=30)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, r: sl.probe(m, THREE.select(np.arange(45) < 14)), "fewer of 'very'"),
        (lambda m, r: sl.probe(m, THREE.select(THREE.targets == 0)), "all have one label"),
        (lambda m, r: sl.probe(m, THREE, k=33), "from 1 to 32"),
        (lambda m, r: sl.probe(m, THREE, k=9, site="z"), "from 1 to 8"),
        (lambda m, r: sl.probe(m, THREE, penalty=[1, 0]), "positive number"),
        (lambda m, r: r[1].vector, "Name the one"),
        (lambda m, r: sl.Intervention(tiny.vector(), when=r[1]), r"when=probe\['bad'\]"),
        (lambda m, r: r[1]["fine"], "no class 'fine'"),
        (lambda m, r: r[1].score(m, LENGTHS), "reads classes"),
        (lambda m, r: r[1, 2], r"Use result\[block\]"),
        (lambda m, r: r[5], "no probe for 5"),
    ],
)
def test_errors_name_the_remedy(tiny_model, three, call, message):
    with pytest.raises(sl.InputError, match=message):
        call(tiny_model("llama"), three)


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
def test_two_named_classes_must_be_named(tiny_model):
    pairs, model = sl.Pairs.builtin()[::10], tiny_model("llama")
    data = sl.Labelled(pairs.texts, ["harmful"] * len(pairs) + ["harmless"] * len(pairs))
    result = sl.probe(model, data, layers=1)
    for unnamed in (
        lambda: result[1].vector,
        lambda: sl.Intervention(tiny.vector(), when=result[1]),
    ):
        with pytest.raises(sl.InputError, match=r"Name the one.*harmful"):
            unnamed()
    assert list(result.vectors) == ["harmful", "harmless"]
    assert (result[1].predict(model, pairs.positive)["harmful"] > 0.5).all()


@pytest.mark.filterwarnings("error::steerlens.SteerlensWarning")
def test_a_probe_of_responses_reads_only_responses(tiny_model):
    model, plain = tiny_model("llama"), sl.Pairs.builtin()[::7]
    pairs = sl.chat_pairs(model, plain, request="how was it?")
    kept, answer = sl.probe(model, pairs, layers=1, pool="response")[1], plain.positive[0]
    text, expected = pairs.texts[0], kept.predict(model, pairs)[0]
    turns = [*text.messages, {"role": "assistant", "content": answer}]
    assert kept.predict(model, [turns]) == pytest.approx([expected], abs=1e-4)
    (prompt,) = sl.chat_prompts(model, "how was it?")
    joined = kept.predict(model, [prompt + answer])
    assert joined == pytest.approx(kept.predict(model, [prompt], [answer]), abs=1e-4)
    assert joined != pytest.approx(kept.predict(model, [prompt + answer], pool=slice(None)))
    with pytest.raises(sl.InputError, match="continuations"):
        kept.predict(model, [f"{prompt}{answer}"])
    with pytest.raises(sl.InputError, match="fitted on answers"):
        sl.Intervention(tiny.vector(), when=kept)
