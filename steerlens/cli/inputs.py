"""From options to models, pairs, prompts and vectors."""

from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from transformers.utils import logging

import steerlens as sl
from steerlens import documents
from steerlens.data.chat import has_template
from steerlens.data.texts import names_a_file
from steerlens.engine.sampling import SamplingOptions
from steerlens.evaluation.scoring.choosing import as_scorers, shared_concept
from steerlens.evaluation.scoring.pair_judge import ENCODER
from steerlens.models import Model, adapt
from steerlens.sites import DEFAULT_SITE, Place
from steerlens.vectors import formats
from steerlens.vectors.fitting import check_belongs

STRENGTH = 0.25
_COLUMNS = ("text", "label", "group", "key", "encoding")


def picked(args: Namespace, *names: str) -> dict[str, Any]:
    """The options that a function takes under the same names. One that a command lacks is None."""
    return {name: vars(args).get(name) for name in names}


def model(args: Namespace, name: str | None = None) -> Model:
    logging.set_verbosity_error()
    return sl.load_model(name or args.model, **picked(args, "device", "dtype", "bits"))


def pairs(args: Namespace, stored: sl.VectorSet | None) -> sl.Pairs | None:
    """The pairs that were asked for, or else the stored vectors' own if those are built in."""
    if args.pairs is None:
        usual = "sentiment" if stored is None else shared_concept(stored.values())
        return None if (concept := args.concept or usual) is None else sl.Pairs.builtin(concept)
    if len(args.pairs) > 2:
        raise sl.InputError("--pairs takes one table, or a positive and a negative file.")
    options = picked(args, *_COLUMNS, "positive", "negative", "positive_label", "escapes")
    return sl.Pairs.read(*args.pairs, prompt=args.pair_prompt, **options)


def labelled(args: Namespace) -> sl.Labelled | None:
    """The file of labelled texts that `probe` was given, if any."""
    if args.labelled is None:
        if args.kind is not None:
            raise sl.InputError("--kind is for a labelled file. Use: steerlens probe FILE --kind")
        return None
    for name in ("pairs", "concept", "positive", "negative", "positive_label"):
        if getattr(args, name) is not None:
            flag = name.replace("_", "-")
            raise sl.InputError(f"--{flag} is for pairs. Leave it out, or give FILE as --pairs.")
    options = picked(args, *_COLUMNS, "kind")
    return sl.Labelled.read(args.labelled, prompt=args.pair_prompt, **options)


def prompts(args: Namespace, file: str | None) -> list[str] | None:
    if file is None:
        return None
    key, options = args.prompt_key or args.key, picked(args, "encoding", "escapes")
    return sl.read_prompts(file, column=args.prompt_column, key=key, **options)


def stored_vectors(args: Namespace) -> sl.VectorSet:
    layer = args.layer[0] if args.layer and len(args.layer) == 1 else None
    options = picked(args, "site", "row", "first_layer", "revision", "filename")
    return sl.load_vectors(args.vectors, layer=layer, key=args.vector_key, **options)


def saved_steering(args: Namespace) -> sl.VectorSet | sl.Intervention:
    if not documents.holds(args.vectors, "intervention"):
        return stored_vectors(args)
    if args.layer:
        raise sl.InputError(f"{args.vectors} names its own blocks. Leave --layer out.")
    return sl.load_intervention(args.vectors)


def in_template(args: Namespace, model: Model) -> bool:
    return has_template(adapt(model), {}) if args.chat is None else args.chat


def sampling(args: Namespace) -> dict[str, Any]:
    return picked(args, *SamplingOptions.__annotations__, "seed")


def running(args: Namespace) -> dict[str, Any]:
    return picked(args, "batch_size", "out", "client")


def intervention(args: Namespace, vectors: Any) -> sl.Intervention:
    options = picked(args, "mode", "keep_norm", "amount", "to", "limit")
    sites: Any = "all" if args.sites == ["all"] else args.sites
    where = {"layers": args.at, "sites": sites, "positions": positions(args)}
    return sl.Intervention(vectors, **where, **options)


def positions(args: Namespace) -> Any:
    if args.first is not None:
        return sl.Tokens.new(args.first)
    return args.positions if args.after is None else sl.Tokens.after(args.after)


def cluster(address: str | None) -> AbstractContextManager[Any]:
    """A Dask client for `--scheduler`, or None."""
    if address is None:
        return nullcontext()
    try:
        from distributed import Client

        return Client(address, timeout=10)
    except ImportError as error:
        raise sl.InputError("--scheduler needs Dask. Run: pip install distributed") from error
    except (OSError, ValueError) as error:
        raise sl.InputError(f"No Dask scheduler answers at {address}. Check it.") from error


class Assignment:
    """What most commands start from. Files are read first, so that a bad one fails at once."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self.stored = stored_vectors(args) if vars(args).get("vectors") is not None else None
        self._pairs = pairs(args, self.stored)
        self._prompts = prompts(args, vars(args).get("prompts"))
        if args.system is not None and not args.chat:
            raise sl.InputError("--system is part of a chat template. Add --chat.")
        self.scorers = self._scorers() if "scorer" in args else []
        if (share := vars(args).get("test")) is not None and not 0 < share < 1:
            raise sl.InputError("--test is the share of the pairs to hold out, between 0 and 1.")
        self.model = model(args)
        if args.chat and self._pairs is not None:
            self._pairs = sl.chat_pairs(self.model, self._pairs, system=args.system)

    @property
    def pairs(self) -> sl.Pairs:
        if self._pairs is None:
            raise sl.InputError("This needs the pairs behind --vectors. Add --pairs or --concept.")
        return self._pairs

    def split(self) -> tuple[sl.Pairs, sl.Pairs]:
        """The pairs to extract from, and those to test on. Stored vectors are tested on all."""
        share = self._args.test
        if share is None and self.stored is not None:
            return self.pairs, self.pairs
        return self.pairs.split(0.25 if share is None else share, self._args.seed)

    def prompts(self, builtin: int | None, typed: list[str] | None = None) -> list[str]:
        """The typed prompts and the file's, or else the first `builtin` of the built-in ones."""
        args, given = self._args, (typed or []) + (self._prompts or [])
        texts = given or sl.builtin_prompts()[:builtin]
        return sl.chat_prompts(self.model, texts, system=args.system) if args.chat else texts

    def layers(self, *, every: bool = False) -> list[int]:
        """Those of `--layer`. Without it: all that are stored, `every` one, or the usual one."""
        adapter = adapt(self.model)
        usual = self.stored or (range(adapter.n_layers) if every else [adapter.n_layers * 3 // 4])
        return sorted({adapter.resolve_layer(layer) for layer in self._args.layer or usual})

    def vectors(self, *, every: bool = False, source: sl.Pairs | None = None) -> sl.VectorSet:
        """The vectors of `layers`: stored, or else extracted from `source` or the pairs."""
        args, adapter, layers = self._args, adapt(self.model), self.layers(every=every)
        if self.stored is None:
            options = {"site": args.site or DEFAULT_SITE, "method": args.method, "pool": args.pool}
            return sl.extract(self.model, source or self.pairs, layers=layers, **options)
        for vec in self.stored.values():
            check_belongs(adapter, vec)
        whole = sl.VectorSet(self.stored.values(), adapter.n_layers)
        chosen = sl.VectorSet([whole[layer] for layer in layers], adapter.n_layers)
        unknown = [vec for vec in chosen.values() if vec.resid_norm is None]
        found = sl.calibrate(self.model, sl.VectorSet(unknown), self._pairs) if unknown else {}
        return sl.VectorSet({**chosen, **found}.values(), adapter.n_layers)

    def strength(self, given: Any) -> Any:
        """A stored vector keeps its scale unless a strength is given."""
        return STRENGTH if given is None and self.stored is None else given

    def check_saving(self, layers: list[int]) -> None:
        """Raise now if the vectors for `layers` could not be saved as asked."""
        args = self._args
        site = next(iter(self.stored.values())).site if self.stored else getattr(args, "site", None)
        if args.save:
            places = [Place(layer, site or DEFAULT_SITE) for layer in layers]
            formats.check_writable(args.save, places, getattr(args, "drop_block_0", False))

    def _scorers(self) -> list[sl.Scorer]:
        args, scorers = self._args, list[Any]()
        if args.words or args.negative_words:
            scorers.append(sl.word_list(self._words(args.words), self._words(args.negative_words)))
        if args.command == "audit" and not (args.scorer or scorers):  # It learns its own judge.
            return []
        if not (args.scorer or scorers or self._pairs):
            raise sl.InputError(
                "Say what to measure: the --pairs behind --vectors, --words, or --scorer."
            )
        usual = [] if scorers else ["pairs" if args.pairs else self.pairs.concept]
        specs: list[Any] = [
            sl.pair_judge(self.pairs, args.encoder or ENCODER) if spec == "pairs" else spec
            for spec in args.scorer or usual
        ]
        return as_scorers(specs + scorers)

    def _words(self, given: list[str] | None) -> list[str]:
        """Each is a word or phrase, or a file with one on each line."""
        read = partial(sl.read_prompts, encoding=self._args.encoding)
        return [w for name in given or () for w in (read(name) if names_a_file(name) else [name])]
