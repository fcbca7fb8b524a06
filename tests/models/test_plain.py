"""A transformers or PEFT model works as it is, in its own pipeline and while it trains."""

import copy
import warnings

import peft
import pytest
import torch
import transformers as hf

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from steerlens.sites import SITES
from tests import naive, tiny
from tests.engine.test_paths import PROMPTS, check
from tests.models.test_unusual_models import assert_same_model, saved

VEC, TOKENS = tiny.vector(), torch.tensor([[5, 9, 2, 7, 11, 3], [8, 1, 4, 6, 0, 0]])
MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
LABELS = torch.tensor([[-100, -100, -100, 7, 11, 3], [-100, -100, 4, 6, -100, -100]])


@pytest.mark.parametrize("family", [*tiny.CONFIGS, *tiny.MORE, *tiny.ODD])
def test_every_family_matches_torch_hooks_on_the_path_of_its_bridge(tiny_model, family):
    conditions = [[tiny.vector(1)], [tiny.vector(0, seed=1), tiny.vector(2, seed=2)]]
    model, reference = tiny_model(f"plain-{family}"), tiny.reference(family)
    is_fast = check(model, reference, PROMPTS, conditions, positions="response")
    assert is_fast or family in ("gpt1", "bloom", "mamba", "opt350")


@pytest.mark.parametrize("family", ["gpt1", "gpt2", "llama", "gemma2", "bloom", "olmo2", "granite"])
@pytest.mark.parametrize("site", SITES)
def test_every_site_is_the_bridges(tiny_model, family, site):
    model, vec = tiny_model(f"plain-{family}"), tiny.vector(1, site=site)
    with sl.attach(model, vec, positions=[1, 2]), torch.no_grad():
        found = model(TOKENS[:1]).logits[0].log_softmax(-1)
    expected = naive.log_probs(tiny.reference(family), TOKENS[0].tolist(), vec, positions=[1, 2])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    if family != "gpt1" and adapt(model).lead == adapt(bridge := tiny_model(family)).lead:
        plain, bridged = (sl.activations(m, tiny.PROMPTS, site=site) for m in (model, bridge))
        torch.testing.assert_close(dict(plain), dict(bridged), atol=1e-4, rtol=0)


def snapshot(model):
    return [
        (
            name,
            type(part),
            sorted(vars(part)),
            part.training,
            len(part._forward_hooks),
            len(part._forward_pre_hooks),
        )
        for name, part in model.named_modules()
    ], [(name, weight.requires_grad, weight.grad) for name, weight in model.named_parameters()]


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
@pytest.mark.parametrize("kind", ["plain-llama", "peft-llama"])
def test_every_function_leaves_the_model_as_it_was(kind, few_pairs, tmp_path):
    model = tiny.build(kind).train()
    tiny.greedy(model, TOKENS, 1)  # PEFT's generate leaves an attribute of its own.
    before, weights = snapshot(model), copy.deepcopy(model.state_dict())
    vec = sl.extract(model, few_pairs, method="gradient")[1].with_strength(0.5)
    sl.sweep(model, vec, tiny.PROMPTS, scorers=len, max_new_tokens=2, out=tmp_path / "run")
    for explain in (sl.writers, sl.readers, sl.trace, sl.project, sl.evaluate):
        explain(model, vec, few_pairs)
    sl.logit_lens(model, vec), sl.rogue_channels(model, few_pairs), sl.probe(model, few_pairs)
    sl.compress(model, vec, few_pairs, 4, steps=0)
    with sl.attach(model, sl.eraser(model, few_pairs, 1) + sl.knock_out(model, "head 0.1")):
        tiny.greedy(model, TOKENS, 2)
    assert snapshot(model) == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert sl.engine_path(model).fast
    model.save_pretrained(tmp_path)


@pytest.mark.parametrize("kind", ["plain-llama", "peft-llama", "plain-mamba"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize(
    "positions", ["prompt", "response", sl.Tokens.new(2), sl.Tokens.after("e")]
)
def test_its_own_generate(tiny_model, kind, options, positions):
    model, texts = tiny_model(kind), tiny.PROMPTS[:2]
    if "mamba" in kind:
        texts, options = texts[:1], {"use_cache": not options}
    tokens, mask = naive.padded(encode(adapt(model), texts), left=True)
    with sl.attach(model, 3 * VEC, positions=positions):
        found = tiny.greedy(model, tokens, 5, attention_mask=mask, **options)[:, -5:]
        expected = sl.generate(model, texts, temperature=0, max_new_tokens=5)
    assert model.tokenizer.batch_decode(found, clean_up_tokenization_spaces=False) == expected


def test_a_pipeline_and_a_beam_search(tiny_model):
    model, options = tiny_model("plain-llama"), {"max_new_tokens": 4, "do_sample": False}
    writer = hf.pipeline("text-generation", model, tokenizer=model.tokenizer)
    with sl.attach(model, 3 * VEC, positions="response"):
        (found,) = writer(
            "the room was", return_full_text=False, add_special_tokens=True, **options
        )
        assert [found["generated_text"]] == sl.generate(
            model, "the room was", temperature=0, max_new_tokens=4
        )
        beams = tiny.greedy(model, TOKENS[:1], 4, num_beams=3, use_cache=False)
        assert torch.equal(beams, tiny.greedy(model, TOKENS[:1], 4, num_beams=3))
    with sl.attach(model, VEC, positions=sl.Tokens.after("e")), pytest.raises(sl.ModelError):
        tiny.greedy(model, TOKENS[:1], 4, num_beams=3)


def test_a_hand_written_cached_loop(tiny_model):
    model, ids = tiny_model("plain-llama"), TOKENS[0].tolist()
    with sl.attach(model, VEC, positions="response"):
        cache = model(TOKENS[:1, :3], use_cache=True).past_key_values
        found = model(TOKENS[:1, 3:], past_key_values=cache).logits[0].log_softmax(-1)
    expected = naive.log_probs(tiny.reference("llama"), ids, VEC, 3, positions="response")[3:]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["plain-gpt2", "gpt2", *["hooked-gpt2"] * tiny.TL3])
@pytest.mark.parametrize("how", [{"positions": -1}, {"mode": "ablate"}])
def test_rows_that_end_in_the_pad_token_are_not_taken_for_padded(tiny_model, kind, how):
    model = tiny_model(kind)
    with sl.attach(model, VEC, **how):
        together, alone = (
            getattr(out := model(rows), "logits", out)[-1] for rows in (TOKENS, TOKENS[1:])
        )
    torch.testing.assert_close(together, alone)


def by_hand(model, mode):
    """On the positions that predict a label, and those after them."""
    chosen = (torch.arange(6) >= torch.tensor([[2], [1]])) & MASK.bool()

    def change(x):
        step = VEC.values if mode == "add" else -(x @ VEC.unit)[..., None] * VEC.unit
        return x + (chosen[..., None] * step).to(x.dtype)

    return naive.on_output(adapt(model).blocks[1], change)


def gradients(model):
    model.zero_grad()
    loss = model(input_ids=TOKENS, attention_mask=MASK, labels=LABELS).loss
    return loss, lambda: loss.backward() or [w.grad for w in model.parameters() if w.requires_grad]


@pytest.mark.parametrize("kind", ["plain-llama", "peft-llama"])
@pytest.mark.parametrize("mode", ["add", "ablate"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_equal_a_hand_written_hooks(kind, mode, reentrant):
    model = tiny.build(kind).train()
    with by_hand(model, mode):
        expected = gradients(model)[1]()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    with sl.attach(model, VEC, mode=mode, positions="response"):
        _, backward = gradients(model)
        model(input_ids=TOKENS[:1], labels=TOKENS[:1])  # Another pass comes between, as in DPO.
        torch.testing.assert_close(backward(), expected, atol=1e-5, rtol=1e-4)


def test_texts_that_are_packed_in_one_row(tiny_model):
    model, real = tiny_model("plain-llama"), MASK.bool()
    positions = torch.arange(6).expand(2, 6)[real][None]
    with sl.attach(model, VEC, positions="response"):
        apart = model(TOKENS, attention_mask=MASK, labels=LABELS).logits[real]
        packed = model(
            TOKENS[real][None], position_ids=positions, labels=LABELS[real][None], use_cache=False
        )
    torch.testing.assert_close(packed.logits[0], apart, atol=1e-4, rtol=0)


def test_training_without_labels_cannot_know_the_response():
    model = tiny.build("plain-llama").train()
    with (
        sl.attach(model, VEC, positions="response"),
        pytest.raises(sl.ModelError, match="no labels"),
    ):
        model(TOKENS)


@pytest.mark.parametrize("kind", ["plain-llama", "peft-llama"])
def test_a_trainer_with_checkpointing_and_autocast(kind, tmp_path):
    rows = [
        {"input_ids": t, "attention_mask": m, "labels": y}
        for t, m, y in zip(TOKENS, MASK, LABELS, strict=True)
    ]
    options = {"max_steps": 2, "use_cpu": True, "bf16": True, "gradient_checkpointing": True}
    arguments = hf.TrainingArguments(
        tmp_path,
        optim="sgd",
        learning_rate=0.1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    ours, theirs, unsteered = (tiny.build(kind) for _ in range(3))
    with sl.attach(ours, VEC, positions="response"):
        hf.Trainer(ours, arguments, train_dataset=rows).train()
    with by_hand(theirs, "add"):
        hf.Trainer(theirs, arguments, train_dataset=rows).train()
    hf.Trainer(unsteered, arguments, train_dataset=rows).train()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)
    assert sl.nll(ours, "it", " was") != sl.nll(unsteered, "it", " was")
    assert sl.engine_path(ours).fast


def test_an_adapter_that_is_added_after_attaching_is_steered_too():
    model, vec = tiny.build("plain-llama"), tiny.vector(site="z")
    sl.attach(model, vec)
    tuned = tiny.with_lora(model)
    late = tuned(input_ids=TOKENS).logits
    sl.detach(model)
    with sl.attach(tuned, vec):
        assert torch.equal(tuned(input_ids=TOKENS).logits, late)


@pytest.mark.parametrize("kind", ["plain-llama", "llama", "gpt1"])
def test_a_deep_copy_keeps_its_own_attachments(kind):
    model = tiny.build(kind)
    plain = tiny.greedy(model, TOKENS[:1], 4)
    with sl.attach(model, 3 * VEC, positions="response"):
        twin, steered = copy.deepcopy(model), tiny.greedy(model, TOKENS[:1], 4)
    assert torch.equal(tiny.greedy(twin, TOKENS[:1], 4), steered) and not torch.equal(
        plain, steered
    )
    sl.detach(twin)
    assert torch.equal(tiny.greedy(twin, TOKENS[:1], 4), plain)


def test_an_architecture_that_transformer_lens_lacks_has_the_residual_sites():
    plain = tiny.reference("llama")
    plain.__class__ = type("NovelForCausalLM", (type(plain),), {})
    model = tiny.with_tokenizer(plain)
    assert check(model, tiny.reference("llama"), PROMPTS, [[tiny.vector(site="resid_pre")]])
    with pytest.raises(sl.ModelError, match=r"has no blocks\.1\.hook_mlp_out"):
        sl.attach(model, tiny.vector(site="mlp_out"))


def test_the_tokenizer_is_the_checkpoints(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(saved(tiny.reference("llama"), tmp_path))
    assert encode(adapt(model), ["it was"]) == [tuple(tiny.tokenizer().encode("it was"))]
    with pytest.raises(sl.ModelError, match=r"Set model\.tokenizer"):
        sl.generate(tiny.reference("llama"), "it was")


def test_what_cannot_be_followed_is_refused(tiny_model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, cause in (
        (peft.get_peft_model(tiny.reference("llama"), config), "adds tokens"),
        (tiny_model("llama").original_model, "bridge itself"),
        (tiny.reference("llama").model, "AutoModelForCausalLM"),
    ):
        with pytest.raises(sl.ModelError, match=cause):
            sl.attach(model, VEC)


def saved_adapter(base, folder, targets, **options):
    tuned = tiny.with_lora(base, targets, **options)
    with warnings.catch_warnings(action="ignore"):
        tuned.save_pretrained(folder)
    return tuned


@pytest.mark.parametrize("target", ["lm_head", "wte"])
def test_an_adapter_on_a_tied_weight_loads_with_pefts_own_logits(tmp_path, target):
    base = hf.AutoModelForCausalLM.from_pretrained(saved(tiny.reference("gpt2"), tmp_path / "base"))
    tuned = saved_adapter(base, tmp_path / "lora", [target])
    assert_same_model(sl.load_model(tmp_path / "lora", device="cpu"), tuned)


def test_an_adapter_that_adds_tokens_loads(tmp_path):
    base = hf.AutoModelForCausalLM.from_pretrained(
        saved(tiny.reference("llama"), tmp_path / "base")
    )
    tokens = tiny.tokenizer(bos_token="<seed:bos>", eos_token=tiny.END)
    base.resize_token_embeddings(len(tokens), pad_to_multiple_of=8)
    tuned = saved_adapter(
        base, tmp_path / "lora", ["q_proj"], modules_to_save=["embed_tokens", "lm_head"]
    )
    tokens.save_pretrained(tmp_path / "lora")
    model = sl.load_model(tmp_path / "lora", device="cpu")
    assert_same_model(model, tuned)
    assert encode(adapt(model), ["it"])[0][0] == tokens.bos_token_id


def test_an_adapter_for_a_multimodal_checkpoint_gives_the_tuned_model(tmp_path):
    from tests import shrinking

    folder = saved(shrinking.random_model("qwen3_5"), tmp_path / "base")
    whole = hf.AutoModelForImageTextToText.from_pretrained(folder, use_kernels=False)
    tuned = saved_adapter(whole, tmp_path / "lora", r".*language_model.*down_proj")
    if not tiny.TL3:  # which cannot run this family
        assert_same_model(sl.load_model(tmp_path / "lora", device="cpu"), tuned)
    tuned.tokenizer = tiny.tokenizer()
    found = sl.activations(tuned, "it was", pool=None)[1][0]
    ids = torch.tensor([tuned.tokenizer.encode("it was")])
    torch.testing.assert_close(
        found, tuned(input_ids=ids, output_hidden_states=True).hidden_states[2][0]
    )


def test_an_adapter_with_missing_weights_is_an_error(tmp_path):
    base = hf.AutoModelForCausalLM.from_pretrained(
        saved(tiny.reference("llama"), tmp_path / "base")
    )
    saved_adapter(base, tmp_path / "lora", ["q_proj"])
    settings = tmp_path / "lora/adapter_config.json"
    settings.write_text(settings.read_text().replace("q_proj", "v_proj"))
    with pytest.raises(sl.ModelError, match="does not fit"):
        sl.load_model(tmp_path / "lora", device="cpu")


@pytest.mark.parametrize("kind", ["deepseek_v3", "gemma4_text"])
def test_heads_of_other_sizes_are_the_input_of_the_output_projection(kind):
    from tests import shrinking

    model = tiny.with_tokenizer(shrinking.random_model(kind).eval())
    for layer in (0, 1):
        found = sl.activations(model, "it was", layers=layer, site="z", pool=None)[layer][0]
        (ids,) = encode(adapt(model), ["it was"])
        torch.testing.assert_close(
            found, naive.activations(model, ids, layer, "z"), atol=1e-4, rtol=0
        )


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
@pytest.mark.parametrize("kind", ["falcon_h1", "gemma4_text"])
def test_readers_has_no_direct_row_where_a_branch_cannot_be_held(kind, few_pairs):
    from tests import shrinking

    model = tiny.with_tokenizer(shrinking.random_model(kind).eval())
    assert "direct" not in sl.readers(model, VEC, few_pairs[:2]).table.index
