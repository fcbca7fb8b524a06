"""The tokenizer that GPT-1 was trained with, as a transformers tokenizer."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BatchEncoding, PreTrainedTokenizerFast

from steerlens.errors import FileError, InputError
from steerlens.files import readable_file
from steerlens.models.gpt1.words import split_words

TOKENIZER_FILES = ("vocab.json", "merges.txt")
WHOLE_TOKENIZER = "tokenizer.json"
"""What transformers 5 saves in the place of those two."""
_MAX_FILE_BYTES = 2**26

_UNK = "<unk>"
# Stands in for a printed <unk>. It is outside the vocabulary, so BPE turns it back into one.
_UNKNOWN_CHARACTER = "\ue000"
# GPT-1 has no pad token, so padding borrows an entry that no text encodes to: this symbol is
# always a word of its own, and so takes its end-of-word id. Lower-cased text cannot spell <PAD>.
_PAD = "<PAD>"
_SPARE_ENTRY = "⠔"


class GPT1Tokenizer(PreTrainedTokenizerFast):
    """GPT-1's word splitting in front of its byte-pair encoding."""

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> BatchEncoding:
        # Every way to encode passes through here. A Python pre-tokenizer could not be pickled.
        if options.get("return_offsets_mapping"):
            raise InputError(
                "GPT-1's tokenizer repairs and respaces text, so offsets would not point into "
                "yours. Use model.to_str_tokens to see the tokens."
            )
        return super()._encode_plus(_respace(text), _respace(text_pair), **options)


def _respace(text: Any) -> Any:
    """Put one space between the words of a text, or of every text in a batch."""
    if isinstance(text, str):
        return " ".join(split_words(text.replace(_UNK, _UNKNOWN_CHARACTER)))
    if isinstance(text, list | tuple):
        return type(text)(map(_respace, text))
    return text


def read_tokenizer(folder: Path, n_ctx: int) -> GPT1Tokenizer:
    """Build the tokenizer from the vocabulary and merges in `folder`."""
    whole = (folder / WHOLE_TOKENIZER).exists() and not (folder / TOKENIZER_FILES[0]).exists()
    names = [WHOLE_TOKENIZER] if whole else TOKENIZER_FILES
    paths = [str(readable_file(folder / name, _MAX_FILE_BYTES)) for name in names]
    try:
        vocab, merges = _read_whole(*paths) if whole else models.BPE.read_file(*paths)
        vocab[_PAD] = vocab.pop(_SPARE_ENTRY)
        bpe = models.BPE(vocab, merges, unk_token=_UNK, end_of_word_suffix="</w>")
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise FileError(
            f"The tokenizer's files in {folder} ({', '.join(names)}) are damaged or are not "
            f"GPT-1's ({error}). Download them again."
        ) from error
    # A merges file that was cut short still parses, and would split words differently.
    unmade = {token for token in vocab if len(token.removesuffix("</w>")) > 1} - {_UNK, _PAD}
    if unmade := unmade - {left + right for left, right in merges}:
        raise FileError(
            f"{paths[-1]} lacks the merges for {len(unmade):,} tokens. Download it again."
        )
    backend = Tokenizer(bpe)
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    backend.decoder = decoders.BPEDecoder(suffix="</w>")
    return GPT1Tokenizer(
        tokenizer_object=backend,
        unk_token=_UNK,
        pad_token=_PAD,
        model_max_length=n_ctx,
        clean_up_tokenization_spaces=False,
    )


def _read_whole(path: str) -> tuple[dict[str, int], list[tuple[str, str]]]:
    # Through the library, which brings an older file's merges into one form.
    bpe = json.loads(Tokenizer.from_file(path).to_str())["model"]
    return bpe["vocab"], [(left, right) for left, right in bpe["merges"]]
