"""From options to models, pairs, prompts and vectors."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging

import steerlens as sl
from steerlens.evaluation.scorers import shared_concept
from steerlens.hooks.edits import block_of
from steerlens.models import Model, adapt


def model(args: Namespace, name: str | None = None) -> Model:
    logging.set_verbosity_error()
    return sl.load_model(name or args.model, device=args.device, dtype=args.dtype)


def pairs(args: Namespace, stored: sl.VectorSet | None) -> sl.Pairs | None:
    """The pairs that were asked for, or else the stored vectors' own if those are built in."""
    if args.pairs is None:
        concept = args.concept or (
            "sentiment" if stored is None else shared_concept(stored.values())
        )
        return None if concept is None else sl.Pairs.builtin(concept)
    if len(args.pairs) > 2:
        raise sl.InputError("--pairs takes one table, or a positive and a negative file.")
    names = ("positive", "negative", "text", "label", "positive_label", "encoding")
    return sl.Pairs.read(*args.pairs, **{name: getattr(args, name) for name in names})


def prompts(args: Namespace) -> list[str] | None:
    if args.prompts is None:
        return None
    return sl.read_prompts(args.prompts, column=args.prompt_column, encoding=args.encoding)


def stored_vectors(args: Namespace) -> sl.VectorSet | None:
    if args.vectors is None:
        return None
    layer = args.layer[0] if args.layer and len(args.layer) == 1 else None
    return sl.load_vectors(
        args.vectors, layer=layer, revision=args.revision, filename=args.filename
    )


def sampling(args: Namespace) -> dict[str, Any]:
    return {
        name: getattr(args, name)
        for name in ("max_new_tokens", "temperature", "top_p", "seed", "positions")
    }


@contextmanager
def cluster(args: Namespace) -> Iterator[Any]:
    """A Dask client for `--scheduler`, or None."""
    if args.scheduler is None:
        yield None
        return
    try:
        from distributed import Client

        client = Client(args.scheduler, timeout=10)
    except ImportError as error:
        raise sl.InputError("--scheduler needs Dask. Run: pip install distributed") from error
    except (OSError, ValueError) as error:
        raise sl.InputError(
            f"No Dask scheduler answers at {args.scheduler}. Check the address."
        ) from error
    with client:
        yield client


class Workspace:
    """What most commands start from. Files are read first, so that a bad one fails at once."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._stored = stored_vectors(args) if "vectors" in args else None
        self._pairs = pairs(args, self._stored)
        self._prompts = prompts(args) if "prompts" in args else None
        self.model = model(args)
        if args.chat and self._pairs is not None:
            self._pairs = sl.chat_pairs(self.model, self._pairs)

    @property
    def pairs(self) -> sl.Pairs:
        if self._pairs is None:
            raise sl.InputError("This needs the pairs behind --vectors. Add --pairs or --concept.")
        return self._pairs

    def prompts(self, builtin: int | None, typed: list[str] | None = None) -> list[str]:
        """The typed prompts and the file's, or else the first `builtin` of the built-in ones."""
        texts = (typed or []) + (self._prompts or []) or sl.builtin_prompts()[:builtin]
        return sl.chat_prompts(self.model, texts) if self._args.chat else texts

    def vectors(self, *, every: bool = False) -> sl.VectorSet:
        """The vectors of `--layer`; without it, `every` block's or the usual one's."""
        args, adapter, stored = self._args, adapt(self.model), self._stored
        layers = args.layer or (None if every else [adapter.n_layers * 3 // 4])
        if stored is None:
            return sl.extract(
                self.model, self.pairs, layers=layers, method=args.method, pool=args.pool
            )
        for vec in stored.values():
            block_of(adapter, vec)
        whole = sl.VectorSet(stored.values(), adapter.n_layers)
        if layers is not None and (args.layer or len(whole) > 1):
            whole = sl.VectorSet([whole[layer] for layer in layers], adapter.n_layers)
        known = all(vec.resid_norm is not None for vec in whole.values())
        return whole if known else sl.calibrate(self.model, whole, self._pairs, pool=args.pool)
