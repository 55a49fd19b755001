"""The report: one self-contained page, and the same figures for DVC and for scripts."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from reflectory.errors import ReflectoryError
from reflectory.evaluation.report import cautions, charts, drifts, rivals, strategies, verdict
from reflectory.evaluation.report.answer import answer
from reflectory.evaluation.report.changes import changes
from reflectory.evaluation.report.costs import amount
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.probe_record import spending
from reflectory.evaluation.report.rows import Row, headline, metrics_in, parts, rival_of
from reflectory.evaluation.report.standing import ranked
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.images.pictures import data_url
from reflectory.images.references import in_parts
from reflectory.storage import FORMAT, write_json, write_text
from reflectory.tasks.messages import text_of
from reflectory.tasks.prompts import without_middle

EXAMPLES = 3  # of problems that got better, and of those that got worse, for each arm and benchmark
THUMBNAIL = 240  # pixels along its longer side
FAINT = 0.1  # a signal smaller than this never gets the deepest colour


def write_report(
    folder: Path,
    subjects: Sequence[EvaluatedModel],
    probes: Mapping[str, Row],
    counts: Mapping[str, Mapping[str, float]],
    audits: Mapping[str, Row] | None = None,
    notice: str = "",
) -> list[Row]:
    """`probes` are by arm; `counts` say what each stage that filters data kept and dropped."""
    rows, comparisons = result_rows(subjects), pair_rows(subjects)
    write_json(folder / "summary.json", {"results": rows, "comparisons": comparisons})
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
        notice=notice,
        verdict=verdict,
        cautions=cautions,
        rivals=rivals,
        strategies=strategies,
        rival_of=rival_of,
        text_of=text_of,
        drifts=drifts,
        drifted=drifts.by_name(rows),
        has_one_seed=cautions.has_one_seed(rows),
        headline=headline,
        parts=parts,
        answer=answer(rows, comparisons),
        ranked=ranked,
        sentences=verdict.verdicts(rows, comparisons),
        comparisons=comparisons,
        changes=_changes(subjects),
        benchmarks=benchmarks,
        charts=charts,
        curves=charts.curves_chart(subjects),
        trained={row["name"]: row for row in rows if "cost" in row},
        amount=amount,
        progress=charts.progress_charts(rows),
        probes=probes,
        spending=spending,
        shown=[subject for subject in subjects if subject.specimens],
        shades=shades,
        with_thumbnails=with_thumbnails,
        without_middle=without_middle,
        counts=counts,
        audits=audits or {},
    )
    write_text(folder / "index.html", page)
    return rows


def with_thumbnails(text: str) -> list[str]:
    """Texts and images in turn, each image as the address that holds it."""
    parts = in_parts(text)
    for place in reversed(range(1, len(parts), 2)):
        try:
            parts[place] = data_url(parts[place], THUMBNAIL)
        except ReflectoryError:  # an environment may have drawn it on another machine
            parts[place - 1 : place + 2] = [f"{parts[place - 1]} [an image] {parts[place + 1]}"]
    return parts


def shades(values: Sequence[float]) -> list[str]:
    """A class for each token: `up` or `down`, from 1 to 5 by its share of the largest signal."""
    largest = max(FAINT, *map(abs, values))
    levels = (round(5 * value / largest) for value in values)
    return [f"{'up' if level > 0 else 'down'}{abs(level)}" if level else "" for level in levels]


def _changes(subjects: Sequence[EvaluatedModel]) -> list[dict[str, Any]]:
    by_name, found = {subject.name: subject for subject in subjects}, []
    for subject in (subject for subject in subjects if subject.start):
        start = by_name[subject.start or ""].beside(subject)
        for benchmark in subject.responses[0]:
            measure = subject.scores[benchmark].measure
            changed = changes(start.attempts(benchmark), subject.attempts(benchmark), measure)
            kinds = {kind: (len(cases), cases[:EXAMPLES]) for kind, cases in changed.items()}
            found.append(
                {"subject": subject, "benchmark": benchmark, "measure": measure, "kinds": kinds}
            )
    return found


def _write_for_dvc(folder: Path, rows: Sequence[Row], subjects: Sequence[EvaluatedModel]) -> None:
    metrics: dict[str, dict[str, Any]] = {}
    for row in rows:
        found = metrics_in(row)
        ends = {f"{name}_{end}" for name in found for end in ("low", "high")}
        shown = {name: value for name, value in found.items() if name not in ends}
        shown["truncated"] = row["truncated"]
        metrics.setdefault(row["name"], {})[row["benchmark"]] = shown
    curves = charts.curve_titles(subjects)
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
            for name in curves
            if name in metrics_of_step
        ],
    }
    # DVC would show a format version as one more metric; these files only repeat summary.json.
    write_text(folder / "metrics.json", json.dumps(metrics, indent=2))
    for name, points in plots.items():
        write_text(folder / "plots" / f"{name}.json", json.dumps(points))
