import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from steerlens.errors import InputError
from steerlens.models.gpt1 import from_transformers


def greedy(reference, row, count):
    for _ in range(count):
        row = torch.cat([row, reference(row[None]).logits[0, -1:].argmax(-1)])
    return row


def force(model, logits):
    """Make every step's logits the given ones, with all other tokens impossible."""
    row = torch.full((model.cfg.d_vocab,), -torch.inf)
    row[: len(logits)] = torch.as_tensor(logits)
    model.add_hook("unembed.hook_out", lambda x, hook: row.expand_as(x))


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("real", [slice(3, None), slice(None, 4)], ids=["left", "right"])
def test_greedy_matches_a_transformers_loop(small, reference, ids, cached, real):
    mask = torch.ones_like(ids)
    mask[0] = 0
    mask[0, real] = 1
    out = small.generate(ids, 8, do_sample=False, use_past_kv_cache=cached, attention_mask=mask)
    assert torch.equal(out[0, 3:], greedy(reference, ids[0, real], 8))
    assert torch.equal(out[1], greedy(reference, ids[1], 8))


def test_an_ordinary_tokenizer_whose_pad_is_its_unk(reference):
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(50)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="w0", pad_token="w0")
    texts = from_transformers(reference, tokenizer).generate(["? w7", "w1 w2 w3"], 5, temperature=0)
    for text, prompt in zip(texts, ([0, 7], [1, 2, 3]), strict=True):
        assert text == " ".join(f"w{i}" for i in greedy(reference, torch.tensor(prompt), 5))


@pytest.mark.weights
def test_unk_is_an_ordinary_token(speaking):
    force(speaking, [0.0])
    assert speaking.generate(["😀", "a b"], 3) == ["<unk>" * 4, "a b " + "<unk>" * 3]


@pytest.mark.weights
def test_rows_stop_separately_at_a_given_token(speaking):
    prompts = ["the cat", "it was a very"]
    free = speaking.generate(prompts, 6, do_sample=False, return_type="tokens")
    stop = int(free[0, 4])
    assert stop not in free[1]
    stopped = speaking.generate(prompts, 6, do_sample=False, eos_token_id=stop)
    assert stopped == [speaking.to_string(free[0, 2:5]), speaking.to_string(free[1])]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16, 9, 4, 1]),
        ({"top_k": 3}, [4, 3, 2, 0]),
        ({"top_p": 0.6}, [4, 3, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [4, 3, 0, 0]),
        ({"freq_penalty": 0.693}, [4, 1.5, 2, 1]),
    ],
)
def test_sampling_distribution(small, options, expected):
    force(small, torch.tensor([0.4, 0.3, 0.2, 0.1]).log())
    prompt = torch.tensor([[0, 1]]).expand(4000, 2)  # Token 0 is padding, which is not penalised.
    torch.manual_seed(0)
    drawn = small.generate(prompt, 1, attention_mask=prompt, **options)[:, -1]
    shares = drawn.bincount(minlength=4) / 4000
    assert shares.tolist() == pytest.approx([p / sum(expected) for p in expected], abs=0.03)


def test_the_context_can_be_filled_exactly(small, ids):
    assert small.generate(ids, 17).shape == (3, 24)
    with pytest.raises(InputError, match="7 tokens plus 18 new ones"):
        small.generate(ids, 18)


@pytest.mark.parametrize(
    "options",
    [{"top_p": 0}, {"top_k": 0}, {"temperature": float("nan")}, {"max_new_tokens": -1}],
)
def test_bad_options(small, ids, options):
    with pytest.raises(InputError, match=next(iter(options))):
        small.generate(ids, **options)
