"""A steered model in lm-evaluation-harness gives what a torch hook on plain transformers gives."""

import json
import sys
from functools import cache
from importlib import import_module

import pytest
import torch

import steerlens as sl
from tests import naive, tiny

lm_eval = pytest.importorskip("lm_eval")

VEC = tiny.vector(1, norm=6.0)
CHOICES = [" a", " wonderful, truly wonderful", " awful"]
TASK = """
task: {kind}
output_type: {kind}
dataset_path: json
dataset_kwargs: {{data_files: {{test: "{folder}/rooms.jsonl"}}, cache_dir: "{folder}/cache"}}
test_split: test
doc_to_text: question
target_delimiter: ""
"""
KINDS = {
    "multiple_choice": "doc_to_choice: choices\ndoc_to_target: 0\nmetric_list: [{metric: acc}]",
    "generate_until": "doc_to_target: question\nmetric_list: [{metric: exact_match}]\n"
    "generation_kwargs: {until: [zzz], max_gen_toks: 6, do_sample: false}",
}
# What `attach` gets, and the same for `naive`.
SETTINGS = {
    "all": ({}, {}),
    "response": ({"positions": "response"},) * 2,
    "prompt": ({"positions": "prompt"},) * 2,
    "last": ({"positions": [-1]},) * 2,
    "new": ({"positions": sl.Tokens.new(2)}, {"positions": lambda n, _: [n - 1, n]}),
    "ablate": ({"mode": "ablate"},) * 2,
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    from lm_eval.tasks import TaskManager

    folder = tmp_path_factory.mktemp("tasks")
    rows = [json.dumps({"question": prompt, "choices": CHOICES}) for prompt in tiny.PROMPTS]
    (folder / "rooms.jsonl").write_text("\n".join(rows))
    for kind, rest in KINDS.items():
        (folder / f"{kind}.yaml").write_text(
            TASK.format(kind=kind, folder=folder.as_posix()) + rest
        )
    return TaskManager(include_path=folder, include_defaults=False).load(list(KINDS))


@pytest.fixture(autouse=True)
def as_if_never_imported_afterwards():
    """While the harness's model class is imported, hooks are wary of passes without a mask."""
    name = "lm_eval.models.huggingface"
    sys.modules[name] = _imported(name)
    yield
    del sys.modules[name]


_imported = cache(import_module)


def harness(model, vec=None, options=None, **how):
    from steerlens.harness import SteeredLM

    return SteeredLM(model, vec and sl.Intervention(vec, **how), **options or {})


def scores(lm, *requests):
    from lm_eval.api.instance import Instance

    found = lm.loglikelihood([Instance("loglikelihood", {}, each, 0) for each in requests])
    return [score for score, _ in found]


def expected_score(plain, lm, context, continuation, vec=VEC, **how):
    start, whole = lm.tok_encode(context), lm.tok_encode(context + continuation)
    ending = whole[len(start) :]
    return -naive.nll(plain, start, ending, vec, **how) * len(ending)


@pytest.mark.parametrize("family", ["gpt2", "plain-llama"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_local_task(tiny_model, tasks, family, setting):
    model, plain, (ours, how) = tiny_model(family), tiny.reference(family), SETTINGS[setting]
    lm = harness(model, VEC, **ours)
    samples = lm_eval.evaluate(lm, tasks, bootstrap_iters=0, log_samples=True)["samples"]
    both = zip(tiny.PROMPTS, samples["multiple_choice"], samples["generate_until"], strict=True)
    changed = 0
    for prompt, scored, written in both:
        expected = [expected_score(plain, lm, prompt, choice, **how) for choice in CHOICES]
        assert [score for score, _ in scored["filtered_resps"]] == pytest.approx(expected, abs=1e-3)
        steered, unsteered = (
            lm.tok_decode(naive.greedy(plain, lm.tok_encode(prompt), 6, vec, [0], **how))
            for vec in (VEC, None)
        )
        assert written["filtered_resps"] == [steered]
        changed += steered != unsteered
    assert changed
    request = tiny.PROMPTS[0], CHOICES[1]
    assert scores(harness(model), request) == pytest.approx(
        [expected_score(plain, lm, *request, None)], abs=1e-3
    )


def test_a_context_that_is_cut_and_a_batch_size_that_is_found(tiny_model):
    model, plain = tiny_model("llama"), tiny.reference("llama")
    lm = harness(model, options={"max_length": 10, "batch_size": "auto"})
    context, continuation = tiny.PROMPTS[1] * 3, " awful"
    with sl.attach(model, VEC, positions="response"):
        found = scores(lm, (context, continuation), ("it", " a"))
    ending = lm.tok_encode(continuation, add_special_tokens=False)
    start = lm.tok_encode(context)[len(ending) - 11 :]
    expected = -naive.nll(plain, start, ending, VEC, positions="response") * len(ending)
    assert found[0] == pytest.approx(expected, abs=1e-3)


def test_requests_that_share_tokens_but_not_contexts(tiny_model):
    model, plain = tiny_model("llama"), tiny.reference("llama")
    requests, lm = [("it", " was a"), ("it was", " a")], harness(model)
    with sl.attach(model, VEC, positions="response"):
        expected = [expected_score(plain, lm, *each, positions="response") for each in requests]
        assert scores(lm, *requests) == pytest.approx(expected, abs=1e-3)


def test_the_harnesss_own_class_is_refused_where_it_would_be_wrong(tiny_model):
    from lm_eval.models.huggingface import HFLM

    model, plain, request = tiny_model("llama"), tiny.reference("llama"), ("it", " was a")
    lm = HFLM(model.original_model, tokenizer=model.tokenizer)
    with sl.attach(model, VEC):
        assert scores(lm, request) == pytest.approx([expected_score(plain, lm, *request)], abs=1e-3)
    with (
        sl.attach(model, VEC, positions="response"),
        pytest.raises(sl.ModelError, match="SteeredLM"),
    ):
        scores(lm, request)


def test_a_bridge_in_compatibility_mode_stays_whole():
    model, tokens, request = tiny.build("gpt2"), torch.tensor([[5, 6, 7]]), ("it", " was a")
    model.enable_compatibility_mode(disable_warnings=True)
    before, lm = model(tokens), harness(model)
    assert torch.equal(model(tokens), before)
    expected = expected_score(tiny.reference("gpt2"), lm, *request, None)
    assert scores(lm, request) == pytest.approx([expected], abs=1e-3)


def test_a_cache_serves_one_steering(tiny_model, tmp_path):
    from lm_eval.api.model import CachingLM

    def cached(vec):
        return scores(CachingLM(harness(tiny_model("llama"), vec), f"{tmp_path}/db"), ("it", " a"))

    assert cached(VEC) == cached(VEC)
    for other in (None, -VEC):
        with pytest.raises(sl.InputError, match="another model or steering"):
            cached(other)


def test_tokens_that_are_found_by_their_text(tiny_model):
    model, plain = tiny_model("llama"), tiny.reference("llama")
    lm, requests = harness(model), [("the room", " was very dull"), ("it", " was awful")]
    with sl.attach(model, VEC, positions=sl.Tokens.after(" was")):
        found = scores(lm, *requests)
    for request, score in zip(requests, found, strict=True):
        chosen = slice(len(lm.tok_encode(f"{request[0]} was")) - 1, None)
        expected = expected_score(plain, lm, *request, positions=chosen)
        assert score == pytest.approx(expected, abs=1e-3)
