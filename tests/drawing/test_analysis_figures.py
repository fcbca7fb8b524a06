from io import BytesIO

import pandas as pd

from steerlens.drawing import Canvas, analyses


def bounded(name, values):
    return {name: values, f"{name}_low": values, f"{name}_high": values}


def test_probe_shows_accuracy_control_and_contrast():
    columns = bounded("accuracy", [0.9, 1.0]) | bounded("contrast", [0.001, 0.3])
    table = pd.DataFrame(
        {"layer": [3, 4], "control_accuracy": [0.4, 0.6], "words_accuracy": 0.7} | columns
    )
    top, bottom = analyses.probe_figure(table, "accuracy", Canvas()).axes
    assert [list(line.get_ydata()) for line in top.lines] == [[0.9, 1.0], [0.4, 0.6], [0.7, 0.7]]
    assert (list(bottom.lines[0].get_ydata()), bottom.get_yscale()) == ([0.001, 0.3], "log")
    assert analyses.probe_figure(table[1:], "accuracy", Canvas()).axes[1].get_yscale() == "linear"


def test_channels_are_drawn_against_each_deviation():
    columns = {"std": [1, 2], "within_class_std": [3, 4], "value": [-5, 6], "value_rank": [2, 1]}
    figure = analyses.channels_figure(
        pd.DataFrame({"layer": 9, "channel": [0, 1]} | columns), 1, 0, Canvas()
    )
    points = [ax.collections[0].get_offsets().tolist() for ax in figure.axes]
    assert points == [[[1, 5], [2, 6]], [[3, 5], [4, 6]]]


def test_tokens_stay_text():
    tokens = {"side": ["promoted", "suppressed"], "token": ["$\\bad$", " \n"]}
    figure = analyses.tokens_figure(
        pd.DataFrame(tokens | {"shift": [2, -1], "measured": [1, 0]}), Canvas()
    )
    figure.savefig(BytesIO())  # Mathtext would raise on the unknown command.
    assert [ax.patches[0].get_width() for ax in figure.axes] == [2, -1]
    assert figure.axes[1].get_yticklabels()[0].get_text() == "' \\n'"


def test_retention_draws_the_known_points_the_identity_and_the_fit():
    table = pd.DataFrame(
        {"kind": "top_k", "scorer": "s", "cosine": [0.5, 0.7]} | bounded("retained", [0.4, None])
    )
    lines = analyses.retention_figure(table, 0.8, Canvas()).axes[0].lines
    assert [list(line.get_ydata()) for line in lines] == [[0.4], [0, 1], [0, 0.8]]
