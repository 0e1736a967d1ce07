"""Curves, drawn without pyplot so that a notebook's own figures are left alone."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from matplotlib.figure import Figure

from tpu_training.identification.report_results import RecognitionCurve
from tpu_training.reports.pages import Html, encode_data_url, render_macro

CURVE_TITLES = {"validation": "Validation mAP@100", "loss": "Loss"}


def plot_training_curves(histories: Mapping[str, list[dict[str, Any]]]) -> Html:
    figure = Figure((9, 2.8), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(CURVE_TITLES)), CURVE_TITLES.items(), strict=True):
        for name, history in histories.items():
            points = [(row["epoch"], row[key]) for row in history if key in row]
            axes.plot(
                [x for x, _ in points],
                [y for _, y in points],
                marker="o" if len(points) < 30 else None,
                markersize=3,
                label=name,
            )
        axes.set(title=title, xlabel="Epoch")
    if len(histories) > 1:
        figure.legend(figure.axes[0].lines, list(histories), loc="outside right upper")
    return _render_figure(figure, "Training curves")


def plot_class_sizes(labels: Iterable[str]) -> Html:
    sizes = sorted(Counter(labels).values(), reverse=True)
    figure = Figure((7, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.step(range(1, len(sizes) + 1), sizes, where="mid")
    axes.set(xlabel="Classes, largest first", ylabel="Images")
    axes.set(**({"yscale": "log"} if sizes[0] > 30 * sizes[-1] else {"ylim": (0, 1.1 * sizes[0])}))
    return _render_figure(figure, "Class sizes")


def plot_recognition_curve(curve: RecognitionCurve) -> Html:
    figure = Figure((7, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(curve.false_match_rates, curve.recognition_rates)
    axes.set(xlabel="New individuals given a name", ylabel="Known ones named correctly", xscale="log", ylim=(0, 1.02))
    return _render_figure(figure, "Correct against false names")


def _render_figure(figure: Figure, description: str) -> Html:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return render_macro("chart", image_uri=encode_data_url(buffer.getvalue(), "png"), description=description)
