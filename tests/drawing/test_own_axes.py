from itertools import pairwise

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import steerlens as sl
from tests import tiny

SHORT = {"scorers": tiny.vowels, "max_new_tokens": 2}
VEC = tiny.vector(2)
RESULTS = {
    "vector": lambda model, pairs: VEC,
    "set": sl.extract,
    "probe": sl.probe,
    "channels": sl.rogue_channels,
    "lens": lambda model, pairs: sl.logit_lens(model, VEC),
    "projection": lambda model, pairs: sl.project(model, VEC, "the room was"),
    "writers": lambda model, pairs: sl.writers(model, VEC, pairs),
    "readers": lambda model, pairs: sl.readers(model, tiny.vector(1), pairs),
    "trace": lambda model, pairs: sl.trace(model, tiny.vector(1), pairs),
    "similarity": lambda model, pairs: sl.similarity(sl.extract(model, pairs)),
    "sweep": lambda model, pairs: sl.sweep(model, VEC, tiny.PROMPTS, **SHORT),
    "retention": lambda model, pairs: sl.retention(sl.sweep(model, [VEC, VEC.top_k(3)], **SHORT)),
    "evaluation": lambda model, pairs: sl.evaluate(model, VEC, pairs),
    "tune": lambda model, pairs: sl.tune(model, VEC, sl.builtin_prompts()[:9], **SHORT),
}


@pytest.mark.parametrize("name", RESULTS)
def test_every_plot_joins_the_users_axes_and_can_drop_its_caption(tiny_model, few_pairs, name):
    result, lengths = RESULTS[name](tiny_model(), few_pairs), []
    for caption in (False, True):
        figure = Figure((7, 3))
        other, ax = figure.subplots(1, 2)
        assert result.plot(ax=ax, caption=caption) is figure
        assert (ax.has_data(), other.has_data(), figure.get_figwidth()) == (True, False, 7)
        assert ax.get_xlabel() or name in ("projection", "similarity")
        lengths.append(sum(len(text.get_text()) for text in figure.findobj(Text)))
    assert lengths[0] < lengths[1]


@pytest.mark.parametrize("name", RESULTS)
def test_at_a_third_of_a_papers_width_nothing_collides(tiny_model, few_pairs, name):
    figure = Figure((6.75, 2.2), layout="constrained")
    ax = figure.subplots(1, 3)[1]
    RESULTS[name](tiny_model(), few_pairs).plot(ax=ax, caption=False)
    figure.draw_without_rendering()
    assert ax.bbox.width / figure.dpi > 0.9
    if legend := ax.get_legend():
        assert legend.get_window_extent().y0 >= ax.bbox.y1 - 1
    for axis in (ax.xaxis, ax.yaxis):
        low, high = sorted(axis.get_view_interval())
        shown = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True)
        boxes = [label.get_window_extent() for at, label in shown if low <= at <= high]
        assert not any(a.padded(-0.5).overlaps(b.padded(-0.5)) for a, b in pairwise(boxes))
