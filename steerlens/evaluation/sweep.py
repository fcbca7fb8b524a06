"""`sweep`: generate under many conditions, and score what comes out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Unpack

from steerlens.data import builtin_prompts
from steerlens.data.texts import as_texts
from steerlens.engine import Sampling
from steerlens.engine.sampling import SamplingOptions
from steerlens.errors import check_count
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.generating import Generating
from steerlens.evaluation.methods import Method, with_halves
from steerlens.evaluation.planning import as_controls, fitted_all, plan, vectors_of, with_methods
from steerlens.evaluation.running import Resources, run
from steerlens.evaluation.score_columns import ScoreColumns
from steerlens.evaluation.scoring import Scorers, judged_pairs, scorers_for
from steerlens.evaluation.sweep_result import SweepResult
from steerlens.files import PathLike
from steerlens.models import Model, adapt
from steerlens.steering import Mode, Positions
from steerlens.storage.conditions import Named, name_interventions

if TYPE_CHECKING:
    from distributed import Client


def sweep(
    model: Model,
    vectors: Named | Method,
    prompts: str | Iterable[str] | None = None,
    *,
    strengths: float | Iterable[float] | None = None,
    amounts: float | Iterable[float] | None = None,
    samples: int = 1,
    scorers: Scorers | None = None,
    controls: bool | Controls = False,
    fluency_model: Model | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: Client | None = None,
    **sampling: Unpack[SamplingOptions],
) -> SweepResult:
    """Run each vector or intervention at each strength with both signs, and the baseline.

    Args:
        vectors: One, several, or a dict of names. A dict's value is one joint condition. A
            `Method` may stand for any of them.
        prompts: By default, the built-in neutral ones.
        strengths: By default, each runs as it is.
        amounts: Run each ablation at each of these amounts.
        samples: Continuations per prompt and condition.
        scorers: What to measure, such as your `Pairs`. Only a built-in concept has a default.
        controls: Add control conditions; see `Controls`.
        fluency_model: Also measure the fluency cost under this second model.
        positions, mode: For plain vectors, as in `Intervention`.
        out: A folder that stores rows as they finish. The same call resumes from it.
        client: A Dask client whose workers do the generating.
        sampling: As for `generate`.
    """
    adapter = adapt(model)
    how, where = Sampling.of(sampling), Resources(batch_size, out, client)
    settings = asdict(how) | {"seed": check_count("seed", seed, 0)}
    texts = builtin_prompts() if prompts is None else as_texts(prompts, "prompt")
    name_all = partial(name_interventions, positions=positions, mode=mode, amounts=amounts)
    named, halves = with_halves(vectors, name_all)
    named, task = fitted_all(adapter, named, texts), Generating(adapter, texts, samples, how)

    chosen = scorers_for(vectors_of(named), scorers)
    for scorer in chosen:
        if scorer.follow is not None:
            scorer.follow(adapter.device)
    scores = ScoreColumns(chosen, None if fluency_model is None else adapt(fluency_model))

    controls = as_controls(controls, named, judged_pairs(chosen))
    strengths = list(strengths) if isinstance(strengths, Iterable) else strengths
    manifest = plan(adapter, task, named, strengths, controls, settings)
    manifest = with_methods(adapter, manifest, halves, strengths)
    return run(adapter, task, manifest, where, SweepResult, scores)
