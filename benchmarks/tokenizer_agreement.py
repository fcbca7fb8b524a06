"""How often does steerlens tokenize a sentence exactly as GPT-1's original recipe does?

    pip install spacy
    python benchmarks/tokenizer_agreement.py book.txt speeches.txt

Each argument is a file of plain English, or a folder of them.
"""

import argparse
import random
import re
import time
from pathlib import Path

import ftfy
import spacy
from tokenizers.models import BPE

from steerlens.files import fetch
from steerlens.models.gpt1.tokenizer import TOKENIZER_FILES, read_tokenizer

SENTENCE_END = re.compile(r"""(?<=[a-z]{3}[.!?])\s+(?=["'A-Z])|(?<=[.!?]")\s+(?=["A-Z])|\n\s*\n""")


def original_recipe(folder):
    """ftfy, spaces around punctuation, spaCy's English tokenizer, lower case, then BPE."""
    english = spacy.blank("en").tokenizer
    files = (str(folder / name) for name in TOKENIZER_FILES)
    bpe = BPE.from_file(*files, unk_token="<unk>", end_of_word_suffix="</w>")

    def encode(sentence):
        text = re.sub("[—–―]", "-", ftfy.fix_text(sentence)).replace("…", "...").replace("´", "'")
        runs = "|".join(re.escape(mark) + "+" for mark in '-~!";?+,)(\\/*[]}{|_')
        text = " ".join(re.sub(runs, r" \g<0> ", text).split())
        return [piece.id for word in english(text) for piece in bpe.tokenize(word.text.lower())]

    return encode


def sample_sentences(path, count, seed):
    """Draw distinct sentences of 3 to 60 words, each on one line."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    text = "\n\n".join(file.read_text(encoding="utf-8", errors="replace") for file in files)
    words = (sentence.split() for sentence in SENTENCE_END.split(text))
    sentences = sorted({" ".join(each) for each in words if 3 <= len(each) <= 60})
    return random.Random(seed).sample(sentences, min(count, len(sentences)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--sentences", type=int, default=2000, help="drawn from each path")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=0, help="disagreements to print for each path")
    args = parser.parse_args()

    folder = fetch("openai-community/openai-gpt", TOKENIZER_FILES)
    tokenizer, recipe = read_tokenizer(folder, 512), original_recipe(folder)
    for path in args.paths:
        sentences = sample_sentences(path, args.sentences, args.seed)
        start = time.perf_counter()
        ours = tokenizer(sentences, add_special_tokens=False)["input_ids"]
        rate = len(sentences) / (time.perf_counter() - start)
        pairs = zip(ours, map(recipe, sentences), strict=True)
        different = [pair for pair in pairs if pair[0] != pair[1]]
        reprinted = tokenizer(tokenizer.batch_decode(ours))["input_ids"]
        stable = sum(a == b for a, b in zip(ours, reprinted, strict=True))
        print(
            f"{path.name}: {len(sentences):,} sentences, "
            f"{1 - len(different) / len(sentences):.2%} agree, "
            f"{stable / len(sentences):.2%} encode back from print, {rate:,.0f} a second"
        )
        for got, expected in different[: args.show]:
            print(f"  ours:   {tokenizer.decode(got)!r}\n  recipe: {tokenizer.decode(expected)!r}")


if __name__ == "__main__":
    main()
