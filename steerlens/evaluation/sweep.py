"""`sweep`: generate under many conditions, and score what comes out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Unpack

from steerlens.data import builtin_prompts
from steerlens.data.texts import as_texts, is_templated, shown
from steerlens.engine import Request, Sampling
from steerlens.engine.engine import check_positions_reached
from steerlens.engine.sampling import SamplingOptions
from steerlens.errors import check_count
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.generating import Generating
from steerlens.evaluation.planning import as_controls, fitted_all, plan
from steerlens.evaluation.running import Resources, run
from steerlens.evaluation.score_columns import ScoreColumns
from steerlens.evaluation.scoring import Scorers, scorers_for
from steerlens.evaluation.sweep_result import SweepResult
from steerlens.files import PathLike
from steerlens.models import Model, adapt
from steerlens.steering import Mode, Positions
from steerlens.storage.conditions import Named, name_interventions

if TYPE_CHECKING:
    from distributed import Client


def sweep(
    model: Model,
    vectors: Named,
    prompts: str | Iterable[str] | None = None,
    *,
    strengths: float | Iterable[float] | None = None,
    samples: int = 1,
    scorers: Scorers | None = None,
    controls: bool | Controls = False,
    fluency_model: Model | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: "Client | None" = None,
    **sampling: Unpack[SamplingOptions],
) -> SweepResult:
    """Run each vector or intervention at each strength with both signs, and the baseline.

    Args:
        vectors: One, several, or a dict of names. A dict's value is one joint condition.
        prompts: By default, the built-in neutral ones.
        strengths: By default, each runs as it is.
        samples: Continuations per prompt and condition.
        scorers: What to measure, such as your `Pairs`. Only a built-in concept has a default.
        controls: Add control conditions; see `Controls`.
        fluency_model: Also measure the fluency cost under this second model.
        positions, mode: For plain vectors, as in `Intervention`.
        out: A folder that stores rows as they finish. The same call resumes from it.
        client: A Dask client whose workers do the generating.
        sampling: As for `generate`.
    """
    adapter, how, where = adapt(model), Sampling.of(sampling), Resources(batch_size, out, client)
    named = fitted_all(adapter, name_interventions(vectors, positions, mode))
    texts = builtin_prompts() if prompts is None else as_texts(prompts, "prompt")
    counts = {text: n * check_count("samples", samples) for text, n in Counter(texts).items()}
    shortest = min(Generating(adapter, counts, None, how).ids.values(), key=len)
    check_positions_reached([Request(shortest, own) for own in named.values()], how)
    chosen = scorers_for([vec for own in named.values() for vec in own.vectors], scorers)
    for scorer in chosen:
        if scorer.follow is not None:
            scorer.follow(adapter.device)
    scores = ScoreColumns(chosen, None if fluency_model is None else adapt(fluency_model))
    settings = asdict(how) | {"seed": check_count("seed", seed, 0)}
    extra, chat = as_controls(controls, named, scorers), is_templated(texts[0])
    manifest = plan(adapter, "sweep", named, strengths, extra, counts, chat, settings)
    facts = {str(text): {"question": shown(text)} for text in counts if shown(text) != text}
    manifest = scores.recorded_in(replace(manifest, facts=facts))
    task = Generating(adapter, counts, manifest.prefixes, how)
    return run(adapter, task, manifest, where, SweepResult, scores)
