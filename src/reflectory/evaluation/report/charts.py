"""The report's charts, each as an image that a page can hold inline."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reflectory.evaluation.report.costs import amount
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.rows import Row, headline, measure_in, rival_of
from reflectory.tasks.measures import ACCURACY, MEASURES, Measure

LONGEST_NAME, LEGEND_WIDTH = 40, 115  # in characters
_ROLE_COLOURS = {"start": "#6b7280", "teacher": "#b45309", "student": "#1d4ed8"}


def curve_titles(subjects: Sequence[EvaluatedModel]) -> dict[str, str]:
    """By metric. Each named reward that an arm logged has a curve of its own."""
    runs = (run for subject in subjects for run in subject.histories.values())
    logged = dict.fromkeys(name for run in runs for step in run for name in step)
    rewards = (name for name in logged if name.startswith("reward/"))
    return {
        "reward": "Training reward",
        **{name: f"Reward: {name.partition('/')[2]}" for name in rewards},
        **{f"validation/{name}": f"Validation {one.title}" for name, one in MEASURES.items()},
        "loss": "Loss",
        "overlap": "Top-k overlap with the teacher",
        "entropy_gap": "Entropy gap",
    }


def results_chart(rows: Sequence[Row]) -> str:
    """Each model's result, and beside it the gain with the interval that decides the verdict."""
    figure = Figure(figsize=(10, 1.3 + 0.38 * len(rows)), layout="constrained")
    measure, has_gains = measure_in(rows[0]), any("gain" in row for row in rows)
    panels = figure.subplots(ncols=1 + has_gains, sharey=True, squeeze=False)[0]

    def square(axes: Any, place: int, colour: str, *estimate: float) -> None:
        value, *ends = (measure.scale * x for x in estimate)
        axes.plot(ends, [place + 0.3] * 2, color=colour, alpha=0.5)
        axes.plot(value, place + 0.3, "s", color=colour, markerfacecolor="white", markersize=5)

    for place, row in enumerate(rows):
        found, colour = headline(row), _ROLE_COLOURS[row["role"]]
        shown = [_scaled(row)]
        if "gain" in row:
            shown.append([measure.scale * x for x in (found.gain, found.gain_low, found.gain_high)])
        for axes, (value, *ends) in zip(panels, shown, strict=False):
            axes.plot(ends, [place, place], color=colour)
            axes.plot(value, place, "o", color=colour)
            axes.grid(axis="x", alpha=0.3)
        if rival := rival_of(row):
            square(panels[0], place, colour, rival.value, rival.low, rival.high)
        if lead := found.over_best_prompt:
            square(panels[1], place, colour, lead.gain, lead.gain_low, lead.gain_high)
    if any("rival" in row for row in rows):
        figure.suptitle(
            "Squares: a start with its rival prompt, and gains over the best prompt", size=10
        )
    panels[0].set_yticks(range(len(rows)), [_short(row["name"]) for row in rows])
    panels[0].set(ylim=(len(rows) - 0.5, -0.5))
    panels[0].set(xlabel=f"{_label(measure)},\nwith each model's own 95% interval")
    if measure.is_share:
        panels[0].set(xlim=(-1, 101))
    if has_gains:
        unit = " (points)" if measure.is_share else ""
        panels[1].axvline(0, color="black", linewidth=0.8)
        panels[1].set(xlabel=f"Gain over its start{unit}.\nIt is clear if its bar misses 0")
    return _as_image(figure)


def cost_chart(rows: Sequence[Row]) -> str | None:
    """In FLOP, unless some stored run has only seconds. A start is a level from zero cost on."""
    if not (trained := [(index, row) for index, row in enumerate(rows) if "cost" in row]):
        return None
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes, in_flops = figure.subplots(), all("flops_charged" in row["cost"] for _, row in trained)
    for index, row in enumerate(rows):
        if "cost" not in row and any(one["start"] == row["name"] for _, one in trained):
            height, style = _scaled(row)[0], _style(index)
            axes.axhline(height, color=style["color"], linestyle="--", linewidth=0.8)
            axes.plot(0, height, **style, linestyle="--", label=row["name"], clip_on=False)
    for index, row in trained:
        cost, style, (height, *ends) = row["cost"], _style(index), _scaled(row)
        own, whole = cost["seconds"], cost["seconds"] + cost["teachers_seconds"]
        if in_flops:
            own, whole = cost["flops"], cost["flops_charged"]
            axes.plot(cost["flops_shared"], height, "|", color=style["color"], markersize=9)
        axes.plot([own, whole], [height, height], **style, linestyle=":", markerfacecolor="white")
        axes.plot(own, height, **style, linestyle="", label=row["name"], clip_on=False)
        axes.plot([own, own], ends, color=style["color"], alpha=0.4)
    axes.set(xlabel="Seconds of training: filled alone, hollow with its teachers and mined data")
    if in_flops:
        _in_flops(axes, "FLOP: filled alone, a tick with teachers and data shared, hollow with all")
    axes.set(ylabel=_label(measure_in(rows[0])), xlim=0)
    return _with_legend(figure)


def progress_charts(rows: Sequence[Row]) -> dict[str, str]:
    """For each start, its arms' results along their runs against the FLOP spent so far."""
    first_benchmark = [row for row in rows if row["benchmark"] == rows[0]["benchmark"]]
    arms = defaultdict(list)
    for index, row in enumerate(first_benchmark):
        if row.keys() & {"validation_curve", "reward_curve"}:
            arms[row["start"]].append((index, row))
    return {start: _progress_chart(own) for start, own in arms.items()}


def _progress_chart(arms: Sequence[tuple[int, Row]]) -> str:
    """A row of panels for each kind of curve. The right ones begin at what the teachers cost."""
    lines = defaultdict(list)  # by the label of their axis
    for key in ("validation_curve", "reward_curve"):
        for index, row in arms:
            if curve := row.get(key):
                label, scale = "Training reward (sampled)", 1
                if measure := MEASURES.get(curve.get("measure")):
                    label, scale = f"Validation {_label(measure).lower()}", measure.scale
                lines[label].append((index, row, np.multiply(curve["points"], (1, scale))))
    costs = [row["cost"] for _, row in arms]
    views = {"flops": "FLOP of its own training"}
    is_known = all("flops_charged" in cost for cost in costs)
    if is_known and any(cost["flops_charged"] > 1.001 * cost["flops"] for cost in costs):
        views["flops_charged"] = "FLOP with its teachers and data charged"
    figure = Figure(figsize=(10, 0.4 + 3 * len(lines)), layout="constrained")
    grid = figure.subplots(len(lines), len(views), sharex="col", sharey="row", squeeze=False)
    for panels, (label, drawn) in zip(grid, lines.items(), strict=True):
        panels[0].set(ylabel=label)
        for axes, (key, title) in zip(panels, views.items(), strict=True):
            for index, row, points in drawn:  # [points, 2]
                spent = points[:, 0] + row["cost"][key] - row["cost"]["flops"]
                axes.plot(spent, points[:, 1], **_style(index), markersize=4, label=row["name"])
                if not points[0, 0] and label.startswith("Validation"):
                    axes.axhline(points[0, 1], color="grey", linestyle="--", linewidth=0.8)
            _in_flops(axes, title)
            axes.grid(alpha=0.3)
    for axes in grid[0]:
        axes.set(xlim=0)
    return _with_legend(figure)


def _in_flops(axes: Axes, label: str) -> None:
    axes.set(xlabel=label)
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(labelbottom=True)
    axes.xaxis.set_major_formatter(lambda flops, _: amount(flops))


def length_chart(rows: Sequence[Row]) -> str | None:
    """A strategy stands at the tokens of all its calls. A vote is a line, from one reply on."""
    if len(rows) < 2 or not any(row["length"] for row in rows):
        return None
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(rows):
        strategy, style, (height, *ends) = row.get("strategy", {}), _style(index), _scaled(row)
        length = strategy.get("tokens", row["length"])
        if votes := strategy.get("votes"):
            line = np.multiply(votes, (1, measure_in(row).scale))  # [sizes, 2]
            axes.plot(*line.T, **style, markersize=3)
        axes.plot(length, height, **style, linestyle="", label=row["name"])
        axes.plot([length] * 2, ends, style["color"], alpha=0.4)
    label = "Tokens in a reply"
    if any("strategy" in row for row in rows):
        label = "Tokens written for a problem, in all calls. A line is a vote of ever more replies"
    axes.set(xlabel=label, ylabel=_label(measure_in(rows[0])), xlim=0)
    return _with_legend(figure)


def pass_chart(rows: Sequence[Row]) -> str | None:
    if rows[0]["samples"] == 1 or measure_in(rows[0]) is not ACCURACY:
        return None
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes, sizes = figure.subplots(), [int(k) for k in rows[0]["pass_at"]]
    for index, row in enumerate(rows):
        rates = [100 * rate for rate in row["pass_at"].values()]
        axes.plot(sizes, rates, **_style(index), label=row["name"])
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(k) for k in sizes])
    axes.set(xlabel="Attempts, k", ylabel="pass@k (%)")
    return _with_legend(figure)


def curves_chart(subjects: Sequence[EvaluatedModel]) -> str | None:
    """Each line is the mean over an arm's seeds."""
    trained = [subject for subject in subjects if subject.histories]
    if not trained:
        return None
    titles = curve_titles(trained)
    lines = {metric: [_mean_curve(subject, metric) for subject in trained] for metric in titles}
    shown = [metric for metric in titles if any(lines[metric])] or ["loss"]
    columns, rows = min(len(shown), 3), 1 + (len(shown) - 1) // 3
    figure = Figure(figsize=(10, 3.4 * rows), layout="constrained")
    for place, metric in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, place)
        for subject, points in zip(trained, lines[metric], strict=True):
            style = _style([one.name for one in subjects].index(subject.name))
            style.update(markersize=4, markevery=1 + len(points) // 12)
            axes.plot(list(points), list(points.values()), **style, label=subject.name)
        axes.set_title(titles[metric], parse_math=False)
        axes.set(xlabel="Step")
    return _with_legend(figure)


def _mean_curve(subject: EvaluatedModel, metric: str) -> dict[int, float]:
    steps = enumerate(zip_longest(*subject.histories.values(), fillvalue={}), 1)
    logged = {step: [run[metric] for run in runs if metric in run] for step, runs in steps}
    return {step: fmean(values) for step, values in logged.items() if values}


def _scaled(row: Row) -> list[float]:
    """The row's value and the ends of its interval, as an axis shows them."""
    found = headline(row)
    return [found.measure.scale * x for x in (found.value, found.low, found.high)]


def _label(measure: Measure) -> str:
    return measure.title.capitalize() + " (%)" * measure.is_share


def _style(index: int) -> dict[str, Any]:
    """By a model's place among all, for every chart alike. The marker changes after ten colours."""
    return {"color": f"C{index % 10}", "marker": "os^DvP"[index // 10 % 6]}


def _short(name: str) -> str:
    """The names of a sweep's arms often differ only at their ends, so the middle is cut."""
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def _with_legend(figure: Figure) -> str:
    labelled = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    by_name = {name: handle for pairs in labelled for handle, name in pairs}
    names, handles = [*map(_short, by_name)], [*by_name.values()]
    columns = min(LEGEND_WIDTH // (max(map(len, names), default=0) + 8), 5)
    figure.set_figheight(figure.get_figheight() + 0.22 * (len(names) // columns))
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    return _as_image(figure)


def _as_image(figure: Figure) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
