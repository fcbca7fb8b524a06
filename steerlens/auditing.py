"""`audit`: from pairs to a verdict that would replicate, by the public functions alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import steerlens as sl
from steerlens.data import check_pairs
from steerlens.data.chat import has_template
from steerlens.data.concepts import builtin_questions
from steerlens.data.texts import as_texts, is_templated
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.sweeps import sweep_figure
from steerlens.drawing.views import page_html
from steerlens.errors import check_nats, unwarned
from steerlens.files import PathLike, write_bytes
from steerlens.models import Model, adapt
from steerlens.stats.intervals import Interval

Sections = dict[str, list[Any]]
"""Views, results and figures, by their heading."""
_FEWEST_PAIRS = _FEWEST_PROMPTS = 12
_STRENGTHS, _BLOCKS = (0.03, 0.06, 0.12, 0.25, 0.5), 6
_KINDS: Any = ("random", "shuffled", "unrelated", "prefix")
_DRAWS = 10  # Shuffled-label vectors differ widely, and the mean of fewer would hide a real effect.
_CONTROLS = {
    "random": "vector: random at equal KL",
    "shuffled": "vector: shuffled at equal KL",
    "unrelated": "vector: unrelated",
    "prompt": "prefix",
}


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Shown):
    """`.table` sets the vector beside its controls, and `.result` has every row behind that."""

    steers: bool
    verdict: str
    table: pd.DataFrame
    methods: str
    """A paragraph for a paper."""
    result: Any
    cautions: list[str]
    explanation: Sections

    @property
    def intervention(self) -> "sl.Intervention":
        """The vector that was measured, at its strength. Raises if it does not steer."""
        if not self.steers:
            raise sl.NoEffectError(f"{self.verdict} Try more pairs, or a larger max_kl.")
        return self.result.interventions["vector"].with_strength(self.table["strength"][0])

    def view(self) -> View:
        note = "Intervals are 95 %, for new test data and a new draw of the pairs."
        return View(self.verdict, self.table, "audit", note, self.cautions)

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the effect beside those of the controls."""
        rows = self.table.assign(vector=self.table["condition"], kind=self.table["condition"])
        rows = rows.assign(layer=None, k=None, strength=None)
        return sweep_figure(rows, "bars", "effect", Canvas(ax, caption, self.verdict))

    def save(self, path: PathLike) -> None:
        """Write one HTML page, which runs no script and loads nothing."""
        sections: Sections = {"": [self, self.plot(caption=False)]}
        if isinstance(self.result, sl.SweepResult):
            samples = self.result.samples(n=6)
            sections["Samples"] = [View("The first prompts, unselected.", samples, prose=True)]
        sections |= self.explanation | {"Methods": [View(self.methods)]}
        save_page(path, "Does it steer?", sections)


def explanation(
    model: Any, steering: "sl.Intervention", pairs: "sl.Pairs", texts: Any, **options: Any
) -> Sections:
    """What writes and reads a vector, and where it goes and fires. `options` are `readers`'."""
    (vec,), size = steering.vectors, options.get("batch_size")

    def section(measure: Callable[[], Any]) -> list[Any]:
        """A part may not suit this model or these texts. The rest of the page is still of use."""
        try:
            result = measure()
        except sl.ModelError as error:
            return [View(f"Not measured. {error}")]
        return [result, result.plot(caption=False)]

    sections = {
        "What reads it": [View("Not measured. These texts are unpaired, so they have no margin.")],
        "What writes it": [View("Not measured. A vector for z is no direction of the stream.")],
    }
    if pairs.paired:  # It comes first, since its options may be wrong.
        sections["What reads it"] = section(lambda: sl.readers(model, steering, pairs, **options))
    if vec.site != "z":
        sections["What writes it"] = section(lambda: sl.writers(model, vec, pairs, batch_size=size))
    sections["Where it goes"] = section(lambda: sl.trace(model, steering, texts, batch_size=size))
    projected = sl.project(model, vec, pairs, batch_size=size)
    return sections | {"Where it fires": [projected.top(8), projected.top(8, lowest=True)]}


def save_page(path: PathLike, title: str, sections: Sections) -> None:
    write_bytes(path, page_html(title, sections).encode())


def audit(
    model: Model,
    pairs: sl.Pairs,
    prompts: Iterable[str] | None = None,
    *,
    scorer: Any = None,
    max_kl: float = 0.1,
    chat: bool | None = None,
    explain: bool = False,
    seed: int = 0,
    out: PathLike | None = None,
    **options: Any,
) -> Audit:
    """Fit a vector on half of the pairs, choose its block and strength, and test it on the rest.

    It steers if its effect is above zero, and above those of random and shuffled-label vectors at
    the same KL.

    Args:
        prompts: Half choose the setting, and half test it. By default, built-in ones.
        scorer: By default the concept's own, or a judge learned from the held-out pairs. If those
            teach no judge, their margins are measured instead of generated text.
        chat: Whether to use the chat template, as by default it does if there is one.
        explain: Also find what writes and reads the vector, for the page that `.save` writes.
        out, options: As for `sweep`, such as `client` or `max_new_tokens`.
    """
    adapter = adapt(model)
    check_nats("max_kl", max_kl)
    train, test = _halves(pairs, seed)
    scorer = _default_scorer(test) if scorer is None else scorer
    chat = (has_template(adapter, {}) or is_templated(pairs.positive[0])) if chat is None else chat
    if chat and not is_templated(pairs.positive[0]):
        train, test = (sl.chat_pairs(model, half) for half in (train, test))
    choosing, testing = _prompts(model, prompts, chat, seed)
    answered = all(text.prompt and text.response for text in train.texts)
    fit = partial(sl.extract, model, pool="response" if answered else "last")
    blocks = np.linspace(adapter.n_layers // 3, adapter.n_layers - 1, _BLOCKS).round().astype(int)
    vectors = [vec for vec in fit(train, layers=blocks.tolist()).values() if vec.norm]
    if not vectors:
        raise sl.InputError("The two sides have the same mean. Check that their texts differ.")

    def run(function: Any, steering: Any, data: Any, folder: str, **more: Any) -> Any:
        more |= options | {"scorers": scorer} if scorer else {}
        path = None if out is None else Path(out) / folder
        return function(model, steering, data, seed=seed, out=path, **more)

    if scorer:
        tried = run(sl.tune, vectors, choosing, "search", max_kl=max_kl, strengths=_STRENGTHS).table
    else:
        with unwarned():  # not held out
            tried = run(sl.evaluate, vectors, train, "search", strengths=_STRENGTHS).summary()
        tried = tried.query("sign == 1").sort_values("shift", ascending=False)
        tried["eligible"] = tried["kl"] <= max_kl
    chosen = tried[tried["eligible"]] if tried["eligible"].any() else tried.sort_values("kl")
    block, strength = int(chosen["layer"].iloc[0]), float(chosen["strength"].iloc[0])

    method = {"vector": sl.Method(partial(fit, layers=block), train)}
    controls = sl.Controls(train, _KINDS, draws=_DRAWS, equal_kl=True)
    function, data = (sl.sweep, testing) if scorer else (sl.evaluate, test)
    result = run(function, method, data, "held_out", strengths=strength, controls=controls)
    table = _table(result, strength)
    measure = f"the score under {result.scorers[0]}" if scorer else "the held-out pairs' margin"
    tested = f"{len(data)} held-out {'prompts' if scorer else 'pairs'}"
    steers, verdict = _verdict(table, f"block {block} at strength {strength:g}", measure)
    methods = (
        f"With steerlens {version('steerlens')}, we took the mean difference of activations in "
        f"{adapter.name or 'the model'} over {len(train)} pairs, and held {len(test)} pairs out. "
        f"On separate data we chose block {block} and a norm of {strength:g} times that block's "
        f"median residual norm, within a KL of {max_kl:g} nats a token. The effect is {measure} "
        f"with the vector added at every position, less that with it subtracted, on {tested}. "
        f"{controls.draws} random and {controls.draws} shuffled-label vectors, and one for an "
        "unrelated concept, were scaled to the same KL. Intervals are 95 % Student's t intervals "
        "from balanced repeated replication (Judkins, 1990) over the test data and the controls' "
        "draws, plus the variance between fits on halves of the pairs (McCarthy, 1969)."
    )
    steering = result.interventions["vector"].with_strength(strength)
    sections = explanation(model, steering, test, testing) if explain else {}
    cautions = _cautions(table, max_kl, steers, sampled=bool(scorer))
    return Audit(steers, verdict, table, methods, result, cautions, sections)


def _halves(pairs: sl.Pairs, seed: int) -> tuple[sl.Pairs, sl.Pairs]:
    check_pairs(pairs)
    if len(pairs) < _FEWEST_PAIRS:
        raise sl.InputError(
            f"audit holds half of the pairs out, so it needs at least {_FEWEST_PAIRS}, not "
            f"{len(pairs)}. Give {_FEWEST_PAIRS - len(pairs)} more; 30 or more work well."
        )
    with unwarned():  # of a grid's rest
        return pairs.split(0.5, seed)


def _default_scorer(test: sl.Pairs) -> Any:
    if test.concept is not None:
        return test.concept
    try:
        return sl.pair_judge(test)
    except (sl.FileError, sl.ModelError):
        raise
    except sl.InputError:  # It cannot tell the sides apart.
        return None


def _prompts(model: Model, given: Iterable[str] | None, chat: bool, seed: int) -> list[list[str]]:
    usual = builtin_questions(chat) if chat else sl.builtin_prompts()
    texts = list(dict.fromkeys(as_texts(usual if given is None else given, "prompt")))
    if len(texts) < _FEWEST_PROMPTS:
        raise sl.InputError(f"audit needs at least {_FEWEST_PROMPTS} prompts, not {len(texts)}.")
    if chat and not is_templated(texts[0]):
        texts = sl.chat_prompts(model, texts)
    order = np.random.default_rng(seed).permutation(len(texts))
    return [[texts[index] for index in half] for half in np.array_split(order, 2)]


def _table(result: Any, strength: float) -> pd.DataFrame:
    costs = result.summary().groupby("vector").max(numeric_only=True)
    rows = []
    for condition, name in ({"vector": "vector"} | _CONTROLS).items():
        row = {"condition": condition, "strength": strength}
        row |= result.compare((name, None, 1), (name, None, -1)).columns("effect")
        if name != "vector":
            row |= result.compare("vector", name).columns("lead")
        rows.append(row | costs.loc[name].filter(["kl", "nll_cost", "repetitive"]).to_dict())
    return pd.DataFrame(rows)


def _verdict(table: pd.DataFrame, setting: str, measure: str) -> tuple[bool, str]:
    own, leads = table.iloc[0], table.set_index("condition")["lead_low"]
    effect = Interval.of(own, "effect")
    found = f"At {setting}, it moves {measure} by {effect:z.3g}, for a KL of {own['kl']:.2g}."
    faults = {
        "That could be chance.": not own["effect_low"] > 0,
        "Its text has collapsed into loops.": bool(own.get("repetitive")),
        "Random vectors may do as much.": not leads["random"] > 0,
        "Vectors from shuffled labels may do as much.": not leads["shuffled"] > 0,
    }
    if fault := next((said for said, is_so in faults.items() if is_so), None):
        return False, f"It is not shown to steer. {found} {fault}"
    return True, f"It steers. {found} That beats random and shuffled-label vectors."


def _cautions(table: pd.DataFrame, max_kl: float, steers: bool, sampled: bool) -> list[str]:
    rows = table.set_index("condition")
    unrelated_may, kl = rows["lead_low"]["unrelated"] <= 0, rows["kl"]["vector"]
    cautions = {
        "No judge could be learned from the held-out pairs, so no generated text was scored. Give "
        "scorer=, or more pairs.": not sampled,
        "An unrelated concept's vector may do as much.": steers and unrelated_may,
        f"On the test data its KL is well past the budget of {max_kl:g}.": kl > 1.5 * max_kl,
    }
    return [said for said, is_so in cautions.items() if is_so]
