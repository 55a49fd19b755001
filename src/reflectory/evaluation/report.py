"""The report: one self-contained page, and the same figures for DVC and for scripts."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from reflectory.evaluation import verdict
from reflectory.evaluation.summary import Subject, result_rows
from reflectory.evaluation.verdict import Row
from reflectory.storage import FORMAT, write_json, write_text

CURVES = {"reward": "Training reward", "validation/accuracy": "Validation accuracy", "loss": "Loss"}
_ROLE_COLOURS = {"start": "#6b7280", "teacher": "#b45309", "student": "#1d4ed8"}


def write_report(
    folder: Path,
    subjects: Sequence[Subject],
    probes: Mapping[str, Sequence[Row]],
    counts: Mapping[str, Mapping[str, float]],
) -> list[Row]:
    """`probes` are by arm; `counts` say what each stage that filters data kept and dropped."""
    rows = result_rows(subjects)
    write_json(folder / "summary.json", {"results": rows})
    _write_for_dvc(folder, rows, subjects)

    benchmarks = {
        row["benchmark"]: [r for r in rows if r["benchmark"] == row["benchmark"]] for row in rows
    }
    template = jinja2.Template(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = template.render(
        format=FORMAT,
        verdict=verdict,
        sentences=verdict.verdicts(rows),
        benchmarks=benchmarks,
        charts={name: _accuracy_chart(chosen) for name, chosen in benchmarks.items()},
        curves=_curves_chart(subjects),
        costs={row["name"]: row["cost"] for row in rows if "cost" in row},
        probes={arm: found for arm, found in probes.items() if found},
        counts=counts,
    )
    write_text(folder / "index.html", page)
    return rows


def _write_for_dvc(folder: Path, rows: Sequence[Row], subjects: Sequence[Subject]) -> None:
    metrics: dict[str, dict[str, Any]] = {}
    for row in rows:
        shown = {key: row[key] for key in ("accuracy", "gain", "truncated") if key in row}
        metrics.setdefault(row["name"], {})[row["benchmark"]] = shown
    plots = {
        "accuracy": [
            {"model": f"{row['name']} on {row['benchmark']}", "accuracy": row["accuracy"]}
            for row in rows
        ],
        "training": [
            {"run": run, "step": step, "metric": name, "value": metrics_of_step[name]}
            for subject in subjects
            for run, history in subject.histories.items()
            for step, metrics_of_step in enumerate(history, 1)
            for name in CURVES
            if name in metrics_of_step
        ],
    }
    # DVC would show a format version as one more metric; these files only repeat summary.json.
    write_text(folder / "metrics.json", json.dumps(metrics, indent=2))
    for name, points in plots.items():
        write_text(folder / "plots" / f"{name}.json", json.dumps(points))


def _accuracy_chart(rows: Sequence[Row]) -> str:
    figure = Figure(figsize=(8, 0.8 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        colour = _ROLE_COLOURS[row["role"]]
        axes.plot([100 * row["low"], 100 * row["high"]], [place, place], color=colour)
        axes.plot(100 * row["accuracy"], place, "o", color=colour)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlim=(-1, 101), ylim=(len(rows) - 0.5, -0.5), xlabel="Accuracy (%), 95% interval")
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return _as_image(figure)


def _curves_chart(subjects: Sequence[Subject]) -> str | None:
    trained = [subject for subject in subjects if subject.histories]
    if not trained:
        return None
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    logged = {
        name for s in trained for run in s.histories.values() for step in run for name in step
    }
    shown = {metric: title for metric, title in CURVES.items() if metric in logged} or CURVES
    [panels] = figure.subplots(1, len(shown), squeeze=False)
    legend = {}
    for axes, (metric, title) in zip(panels, shown.items(), strict=True):
        for index, subject in enumerate(trained):
            for history in subject.histories.values():
                points = {step: row[metric] for step, row in enumerate(history, 1) if metric in row}
                [legend[subject.name]] = axes.plot(
                    list(points), list(points.values()), ".-", color=f"C{index}"
                )
        axes.set(title=title, xlabel="Step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    return _as_image(figure)


def _as_image(figure: Figure) -> str:
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
