"""The tokenizer that GPT-1 was trained with, and its way of splitting words.

That recipe is ftfy, spaces around most punctuation, then spaCy's English tokenizer. These rules
give spaCy's result without spaCy, and also keep whole the words that GPT-1 itself prints.
"""

import json
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import ftfy
import regex
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BatchEncoding, PreTrainedTokenizerFast

from steerlens.errors import FileError, InputError
from steerlens.files import readable_file, reported_as_damage

# Peeling marks is quadratic in a word's length.
_MAX_WORD_LENGTH = 10_000

_PLAIN_MARKS = str.maketrans({"—": "-", "–": "-", "―": "-", "…": "...", "´": "'"})
_SPACED_RUN = regex.compile(r"""([-~!";?+,)(\\/*\[\]}{|_])\1*""")
_UNSPACED_BREAK = regex.compile(r"[^ ]\n|\n[^ ]|\n  ")

_QUOTES = "'\"`«»"
_MARKS = _QUOTES + r",:;!?¿¡()\[\]{}<>_#*&·。"
_CURRENCY = r"(?:US|C|A)?\$|[£€¥₹₽]"
_UNITS = "[kdcmµn]?m|ha|yd|in|ft|[kmµ]?g|t|lb|oz|kmh|mph|h?Pa|m?bar|[kmgt]b|[KMGT]B|[TGMK]|%"
_PREFIX = regex.compile(rf"\.\.+|{_CURRENCY}|[{_MARKS}§%=+\p{{So}}]")
_SUFFIX = regex.compile(
    rf"""(?rx) (?: \.\.+ | '[sS] | [{_MARKS}\p{{So}}]
    | (?<=[0-9]) (?:{_CURRENCY})
    | (?<=[0-9\p{{Ll}}%²{_MARKS}] | \p{{Lu}}\p{{Lu}} | °[FCK]) \. )"""
)
_UNIT = regex.compile(rf"(?r)(?<=[0-9])(?:{_UNITS})")
_INFIX = regex.compile(
    rf"""(?x) ( \.\.+ | \p{{So}}
    | (?<=[0-9]) \^ (?=[0-9])
    | (?<=[\p{{Ll}}{_QUOTES}]) \. (?=[\p{{Lu}}{_QUOTES}])
    | (?<=[\p{{L}}0-9]) [:<>=] (?=\p{{L}}) )"""
)
_ADDRESS = regex.compile(r"(?:[\w.%:]+@)?(?:[^\W_]+\.)+\p{Ll}{2,63}(?::\d{2,5})?(?:#\w*)?")
_CLOCK = regex.compile(r"([1-9]|1[0-2])([ap]m|[ap]\.m\.)")
# Lower-cased titles, initials and lone clitics, as in "mr. smith , i 'm from the u.s. army".
_PRINTED = regex.compile(r"(?:mrs?|ms|dr|st|jr|mt|inc|ph\.d)\.|(?:[a-z]\.){2,}|'(?:m|ve)")

_ABBREVIATIONS = """
    Mr Mrs Ms Messrs Dr Prof Rev Gen Gov Sen Rep Adm St Mt Jr Ph.D Bros Co co Corp Inc Ltd
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec a.m p.m e.g E.g E.G i.e I.e I.E vs v.s
    Ak Ala Ariz Ark Calif Colo Conn D.C Del Fla Ga Ia Id Ill Ind Kan Kans Ky La Mass Md Mich Minn
    Miss Mo Mont N.C N.D N.H N.J N.M N.Y Neb Nebr Nev Okla Ore Pa S.C Tenn Va Wash Wis
    a b c d e f g h i j k l m n o p q r s t u v w x y z
"""
_UNSPLIT = """
    's 'S 'd 'll 're 'em 'nuff 'bout 'cause 'Cause 'cos 'Cos 'coz 'Coz 'cuz 'Cuz ''
    doin' Doin' goin' Goin' havin' Havin' lovin' Lovin' nothin' Nothin' nuthin' Nuthin'
    somethin' Somethin' ol' Ol' <3 :D :P :p :O :o :x :X :3 :0 :1 =D =3
"""
# Each row: stems, and the endings that split off them with or without their apostrophes.
_CONTRACTIONS = (
    ("i", "'m 'm+a"),
    ("i you he she it we they", "'ll 'll+'ve 'd 'd+'ve"),
    ("i you we they", "'ve"),
    ("you we they", "'re"),
    ("he she it", "'s"),
    ("who what when where why how there that this these those", "'ll 'll+'ve 'd 'd+'ve"),
    ("who what when where why how there that this", "'s"),
    ("who what when where why how there these those", "'re 've"),
    ("ca could do does did had may might must need ought sha should wo would", "n't n't+'ve"),
    ("could might must should would not", "'ve"),
    ("ai are is was were have has dare", "n't"),
)
_NOT_CONTRACTIONS = "ill its hell shell shed were well whore"
_COMPOUNDS = "can+not gon+na got+ta let+'s c'm+on how+'d+'y"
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


def _listed_words() -> dict[str, tuple[str, ...]]:
    """The words that the affix rules would get wrong, each with its parts."""
    splits = _COMPOUNDS.split()
    for stems, endings in _CONTRACTIONS:
        for stem, ending in product(stems.split(), endings.split()):
            splits += [f"{stem}+{ending}", f"{stem}+{ending}".replace("'", "")]
    splits = [s for s in splits if s.replace("+", "") not in _NOT_CONTRACTIONS.split()]
    splits += [split.capitalize() for split in splits]
    splits += ["y'+all", "y+all", *_UNSPLIT.split()]
    splits += [f"{short}." for short in _ABBREVIATIONS.split()]
    return {split.replace("+", ""): tuple(split.split("+")) for split in splits}


_LISTED = _listed_words()


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`. A line break is the word "\\n"."""
    text = ftfy.fix_text(text).translate(_PLAIN_MARKS)
    lines = _SPACED_RUN.sub(r" \g<0> ", text).split("\n")
    # The recipe drops blank lines. They stay if every line break is spaced as GPT-1 prints it.
    if _UNSPACED_BREAK.search(text):
        lines = [line for line in lines if line.strip()]
    words: list[str] = []
    for line in lines:
        words += ["\n", *(word.lower() for chunk in line.split() for word in _split_chunk(chunk))]
    return words[1:]


@lru_cache(maxsize=2**16)
def _split_chunk(chunk: str) -> tuple[str, ...]:
    """Peel marks off both ends of a run of non-spaces, then split what is left."""
    if len(chunk) > _MAX_WORD_LENGTH:
        raise InputError(
            f"The text has {len(chunk):,} characters without a space, past the limit of "
            f"{_MAX_WORD_LENGTH:,}. Remove the part that starts {chunk[:20]!r}."
        )
    if _PRINTED.fullmatch(chunk):
        return (chunk,)
    before: list[str] = []
    after: list[str] = []
    while chunk and not _listed(chunk):
        prefix = match[0] if (match := _PREFIX.match(chunk)) else ""
        rest = chunk.removeprefix(prefix)
        suffix = "" if _listed(rest) else _suffix(rest)
        if suffix and _listed(chunk.removesuffix(suffix)):
            prefix = ""
        if not (prefix or suffix):
            break
        before.append(prefix)
        after.append(suffix)
        chunk = chunk.removeprefix(prefix).removesuffix(suffix)
    middle = _listed(chunk) or ([chunk] if _ADDRESS.fullmatch(chunk) else _INFIX.split(chunk))
    return tuple(filter(None, (*before, *middle, *reversed(after))))


def _suffix(chunk: str) -> str:
    match = _SUFFIX.match(chunk) or _UNIT.match(chunk)  # Both patterns match backwards.
    return match[0] if match else ""


def _listed(chunk: str) -> tuple[str, ...]:
    clock = _CLOCK.fullmatch(chunk)
    return clock.groups() if clock else _LISTED.get(chunk, ())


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
    with reported_as_damage(" or ".join(paths), "GPT-1's tokenizer"):
        vocab, merges = _read_whole(*paths) if whole else models.BPE.read_file(*paths)
        vocab[_PAD] = vocab.pop(_SPARE_ENTRY)
        bpe = models.BPE(vocab, merges, unk_token=_UNK, end_of_word_suffix="</w>")
    # A merges file that was cut short still parses, and would split words differently.
    unmade = {token for token in vocab if len(token.removesuffix("</w>")) > 1} - {_UNK, _PAD}
    if unmade := unmade - {left + right for left, right in merges}:
        raise FileError(f"{paths[-1]} lacks {len(unmade):,} tokens' merges. Download it again.")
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
