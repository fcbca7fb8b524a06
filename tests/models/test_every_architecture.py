"""Each causal architecture of transformers gives transformers' own numbers, or is refused."""

from contextlib import contextmanager

import pytest
import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import steerlens as sl
from steerlens.data.tokenizing import decode, encode
from steerlens.engine import Request, Sampling, completions, in_order, likelihoods, run
from steerlens.models import abilities, adapt
from steerlens.steering import UNSTEERED
from tests import naive, shrinking, tiny

TEXTS = ["it", "we sat down for dinner and then", "the room was very warm, " * 4 + "and we"]
NEW_TOKENS = 4
TOLERANCE = {"atol": 2e-4, "rtol": 2e-4}
# Refusing everything would pass otherwise.
NEVER_REFUSED = {"gpt2", "gpt_neox", "llama", "mistral", "qwen3", "gemma3_text", "phi3", "mamba"}


class Oracle:
    """Plain transformers with a torch hook, on one unpadded and uncached sequence at a time."""

    def __init__(self, plain):
        self.plain = plain

    @property
    def blocks(self):
        """The first list of modules in the text decoder that has one for each layer."""
        modules = (*self.plain.get_decoder().modules(), *self.plain.modules())
        lists = (module for module in modules if isinstance(module, torch.nn.ModuleList))
        return next(found for found in lists if len(found) == shrinking.LAYERS)

    @contextmanager
    def steered(self, vec, start):
        def add(resid):
            return torch.cat([resid[:, :start], resid[:, start:] + vec.values], 1)

        with naive.on_output(self.blocks[vec.layer], add):
            yield

    @torch.no_grad()
    def log_probs(self, ids):
        return self.plain(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)

    def activations(self, ids, layer):
        found = []
        with naive.on_output(
            self.blocks[layer], lambda resid: found.append(resid.clone()) or resid
        ):
            self.log_probs(ids)
        (resid,) = found
        return resid[0]

    def greedy(self, prompt, vec):
        """The new tokens, and the log-probabilities that each was chosen from."""
        ids = list(prompt)
        with self.steered(vec, len(prompt) - 1):
            for _ in range(NEW_TOKENS):
                table = self.log_probs(ids)
                ids.append(int(table[-1].argmax()))
        return ids[len(prompt) :], table[len(prompt) - 1 :]


def vector(model, layer):
    values = torch.randn(adapt(model).d_model, generator=torch.Generator().manual_seed(layer))
    return sl.SteeringVector(values, layer)


def check_likelihoods(model, oracle):
    """One batch of mixed lengths, each text unsteered and steered at each block."""
    adapter, requests, expected = adapt(model), [], []
    for ids in encode(adapter, TEXTS):
        ids, cut = (*ids, 7, 8), len(ids) // 2 + 1

        def scored(table, ids=ids, cut=cut):
            return [float(table[position - 1, ids[position]]) for position in range(cut, len(ids))]

        requests.append(Request(ids[:cut], UNSTEERED, continuation=ids[cut:]))
        expected += scored(oracle.log_probs(ids))
        for layer in range(shrinking.LAYERS):
            vec = vector(model, layer)
            steering = sl.Intervention(vec).fitted_to(adapter)
            requests.append(Request(ids[:cut], steering, continuation=ids[cut:]))
            with oracle.steered(vec, 0):
                expected += scored(oracle.log_probs(ids))
    found = in_order(run(adapter, requests, likelihoods()))
    torch.testing.assert_close([p for each in found for p in each.log_probs], expected, **TOLERANCE)


def check_activations(model, oracle):
    vec = vector(model, 0)
    found = sl.activations(model, TEXTS, layers=[0, 2, 3], pool=None, steering=vec)
    for row, ids in enumerate(encode(adapt(model), TEXTS)):
        for layer in found:
            with oracle.steered(vec, 0):
                expected = oracle.activations(ids, layer)
            torch.testing.assert_close(found[layer][row], expected, **TOLERANCE)


def check_generate(model, oracle):
    """The texts, and also their NLL, which shows a fault that is too small to change them."""
    adapter, vec = adapt(model), vector(model, 1)
    steering = sl.Intervention(vec, positions="response").fitted_to(adapter)
    requests = [Request(ids, steering) for ids in encode(adapter, TEXTS)]
    options = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
    texts = sl.generate(model, TEXTS, steering, **options)
    found = in_order(run(adapter, requests, completions(Sampling.of(options), costs=True)))
    for request, text, completion in zip(requests, texts, found, strict=True):
        new, _ = oracle.greedy(request.prompt, vec)
        stops = (count for count, token in enumerate(new, 1) if token in adapter.stop_ids)
        new = tuple(new[: next(stops, None)])
        assert (completion.tokens, text) == (new, decode(adapter, new))
        table = oracle.log_probs(request.prompt + new)[len(request.prompt) - 1 :]
        nll = -float(table[range(len(new)), new].mean())
        torch.testing.assert_close(completion.nll, nll, **TOLERANCE)


def check_own_generate(model, oracle, texts):
    vec, prompts = vector(model, 1), encode(adapt(model), texts)
    options = {"do_sample": False, "stop_at_eos": False, "verbose": False, "return_type": "tokens"}
    gives_logits = isinstance(model, tiny.TransformerBridge)  # GPT-1's model is not one.
    if gives_logits:
        options["output_logits"] = True
    with sl.attach(model, vec, positions="response"):
        found = model.generate(texts, NEW_TOKENS, **options)
    for row, ids in enumerate(prompts):
        new, table = oracle.greedy(ids, vec)
        assert (found.sequences if gives_logits else found)[row, -NEW_TOKENS:].tolist() == new
        if gives_logits:
            log_probs = torch.stack(found.logits)[:, row].log_softmax(-1)
            torch.testing.assert_close(log_probs, table, **TOLERANCE)


def check_half_precision(model, oracle):
    """Its rounding neither hides a fault from the trials, nor passes for one."""
    half = sl.load_model(oracle.plain.name_or_path, device="cpu", dtype="bfloat16")
    found, expected = abilities(adapt(half)), abilities(adapt(model))
    assert found.pads_left == expected.pads_left
    # Version 3's cache for CodeGen raises in this dtype alone, and is rightly left unused.
    if not (tiny.TL3 and adapt(half).architecture == "codegen"):
        assert found.no_cache == expected.no_cache
        if isinstance(model, tiny.TransformerBridge):
            assert half.adapter.supports_kv_cache == model.adapter.supports_kv_cache
    assert len(sl.generate(half, TEXTS[:2], vector(half, 1), max_new_tokens=2)) == 2


CHECKS = {
    "likelihoods": check_likelihoods,
    "activations": check_activations,
    "generate": check_generate,
    "model.generate": lambda model, oracle: check_own_generate(model, oracle, TEXTS[-1:]),
    "model.generate on a batch": lambda model, oracle: check_own_generate(model, oracle, TEXTS),
    "bfloat16": check_half_precision,
}


def saved_oracle(model_type, folder):
    try:
        shrinking.random_model(model_type).save_pretrained(folder)
        plain = hf.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", use_kernels=False
        )
        assert Oracle(plain).log_probs(range(5, 45)).isfinite().all()
    except Exception as error:
        pytest.skip(f"transformers cannot run {model_type} at a tiny size: {error!r:.200}")
    tokenizer = tiny.gpt1_tokenizer() if model_type == "openai-gpt" else tiny.tokenizer()
    tokenizer.save_pretrained(folder)
    return Oracle(plain)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_right_numbers_or_a_clear_refusal(model_type, tmp_path, record_property):
    oracle = saved_oracle(model_type, tmp_path)
    try:
        model = sl.load_model(tmp_path, device="cpu")
    except sl.ModelError as error:
        assert model_type not in NEVER_REFUSED
        print(error)
        unknown = "has no support" in str(error)
        record_property("outcome", "not in TransformerLens" if unknown else "refused on loading")
        return
    refused = []
    for name, check in CHECKS.items():
        try:
            check(model, oracle)
        except (sl.ModelError, NotImplementedError) as error:
            # TransformerLens refuses some uses of its own generate, and says why.
            assert isinstance(error, sl.ModelError) or "generation is not supported" in str(error)
            print(name, error)
            refused.append(name)
    path = "fast" if sl.engine_path(model).fast else "general"
    but = f", but refused in {' and '.join(refused)}" if refused else ""
    record_property("outcome", f"right on the {path} path{but}")


def check_transformers_generate(model, oracle):
    vec, (ids,) = vector(model, 1), encode(adapt(model), TEXTS[-1:])

    def written():
        tokens = torch.tensor([ids])
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1}
        options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        return torch.cat(model.generate(tokens, attention_mask=tokens**0, **options).logits)

    try:
        plain = written()
    except Exception:  # transformers itself cannot, at this size.
        return
    _, unsteered = oracle.greedy(ids, 0 * vec)
    if torch.allclose(plain.log_softmax(-1), unsteered, **TOLERANCE):  # Its own cache may be off.
        with sl.attach(model, vec, positions="response"):
            found = written().log_softmax(-1)
        torch.testing.assert_close(found, oracle.greedy(ids, vec)[1], **TOLERANCE)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_plain_model_gives_right_numbers_or_a_clear_refusal(
    model_type, tmp_path, record_property
):
    oracle = saved_oracle(model_type, tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False)
    try:
        for check in (
            check_likelihoods,
            check_activations,
            check_generate,
            check_transformers_generate,
        ):
            check(model, oracle)
    except sl.ModelError as error:
        assert model_type not in NEVER_REFUSED
        print(error)
        record_property("outcome", "plain: refused")
        return
    path = "fast" if sl.engine_path(model).fast else "general"
    record_property("outcome", f"plain: right on the {path} path")
