import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from keep_release import RELEASED

from reflectory.errors import ReflectoryError
from reflectory.evaluation.conditions import CONDITIONS, Conditions
from reflectory.evaluation.report.evaluated_models import EvaluatedModel
from reflectory.evaluation.report.summary import pair_rows, result_rows
from reflectory.evaluation.report.verdict import verdicts
from reflectory.storage import write_json
from reflectory.tables import write_table
from reflectory.tasks.data.splits import read_benchmarks
from reflectory.tasks.problems import Attempt, Problem
from reflectory.workspace import layout
from reflectory.workspace.cli.comparing import print_comparison
from reflectory.workspace.stages.conditions import save_conditions
from reflectory.workspace.tracking.records import Record, record_path

PROBLEMS = [Problem(f"What is {n} + {n + 100}?", str(2 * n + 100)) for n in range(100)]
PARAMS = {"evaluation": {"max_new_tokens": 24}, "chat": {}, "precision": "fp32"}


def store(root, right, problems=PROBLEMS, files=(), code="v1", cut_off=0, **params):
    """A workspace's results. `right` has each model's number of right answers, seed by seed."""
    subjects = []
    for name, counts in right.items():
        runs = [name] if name == "base" else [f"{name}-{seed}" for seed in range(len(counts))]
        responses = []
        for run, count in zip(runs, counts, strict=True):
            attempts = [
                Attempt(
                    p.id, p.question, p.answer, p.answer if n < count else "0", n < count, cut, 5
                )
                for n, p in enumerate(problems)
                for cut in [n >= 100 - cut_off]
            ]
            responses.append({"exam": attempts})
            write_table(root / layout.RESPONSES / run / "exam.parquet", Attempt, attempts)
            conditions = Conditions.of(PARAMS | params, code, dict(files), {"exam": problems})
            conditions.save(root / layout.RESPONSES / run / CONDITIONS)
        trained = () if name == "base" else ("grpo", "base", dict.fromkeys(runs, ()))
        subjects.append(
            EvaluatedModel(name, "student" if trained else "start", responses, *trained)
        )
    summary = {"results": result_rows(subjects), "comparisons": pair_rows(subjects)}
    write_json(root / "reports/summary.json", summary)
    return summary


@pytest.fixture
def said(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def compare(*names, as_json=False):
        print_comparison(*names, as_json=as_json)
        out, err = capsys.readouterr()
        return json.loads(out) if as_json else out + err

    return compare


def test_compare_gives_the_reports_verdict(said):
    summary = store(Path(), {"base": [50], "a": [72, 73, 76], "b": [70, 71, 71], "c": [30]})
    assert said("a", "b").strip() in verdicts(*summary.values())
    assert said("a", "b", as_json=True) == summary["comparisons"][:1]
    [gain], row = said("a", "base", as_json=True), summary["results"][1]
    assert (gain["low"], gain["high"]) == (row["gain_low"], row["gain_high"])
    assert re.search(r"cannot be told apart.*6 comparisons", said("a", "b"))
    assert re.search(
        r"c scores below a-1 on exam: -43.0.*\n.*seed noise is unknown", said("c", "a-1")
    )
    with pytest.raises(ReflectoryError, match="Did you mean 'base'"):
        said("a", "bsae")


def test_across_workspaces_only_shared_problems_count_and_cut_offs_are_named(said):
    store(Path(), {"base": [50], "a": [72]}, cut_off=50)
    store(Path("other"), {"base": [10]}, PROBLEMS[:60])
    printed = said("a", "other:base")
    assert re.search(r"(?s)a scores above other:base on exam: \+83.3.*the 60 problems", printed)
    assert "17% of a's replies on exam were cut off" in printed


def all_with(**changes):
    return {"problems": [replace(problem, **changes) for problem in PROBLEMS]}


def own_grader(path, *hashes):
    grader = json.dumps({"name": "function", "function": f"{path}:check"})
    return all_with(grader=grader) | {"files": {path: list(hashes)}}


def with_files(**hashes):
    """As a pattern such as `docs/*.txt` finds them."""
    world = json.dumps({"name": "search", "corpus": "docs/*.txt"})
    files = {f"docs/{name}.txt": [content] for name, content in hashes.items()}
    return all_with(environment=world) | {"files": files}


def packages(*hashes):
    files = {f"rules{n}/__init__.py": [content] for n, content in enumerate(hashes)}
    return own_grader("marks.py") | {"files": files}


def judge(**endpoint):
    endpoint = {"url": "http://localhost:1/v1", "name": "big", **endpoint}
    return all_with(grader=json.dumps({"name": "judge", "endpoint": endpoint}))


def reworded(wording):
    return {"problems": [replace(p, question=wording(p.question)) for p in PROBLEMS]}


def sampled(**settings):
    return {"evaluation": {"temperature": 1.0, **settings}}


@pytest.mark.parametrize(
    ("ours", "theirs", "named"),
    [
        ({}, {"evaluation": {"max_new_tokens": 4}}, "max_new_tokens is 24 in the first and 4 in"),
        (sampled(), sampled(temperature=0.5), "evaluation.temperature"),
        (sampled(), sampled(top_p=0.5), "evaluation.top_p"),
        ({}, {"chat": {"system": "Be brief."}}, 'chat.system is not set in the first and "Be br'),
        ({}, {"chat": {"template_options": {"enable_thinking": False}}}, "enable_thinking"),
        ({}, {"precision": "bf16"}, "precision"),
        ({}, all_with(grader='{"name": "numeric", "tolerance": 0.1}'), "exam's grader.tolerance"),
        ({}, all_with(aliases=("0",)), "exam's aliases"),
        ({}, all_with(environment='{"name": "calculator"}'), "exam's environment.name"),
        (judge(), judge(name="small"), "grader.endpoint.name"),
        (own_grader("marks.py", "a"), own_grader("marks.py", "b"), "marks.py has other contents"),
        (with_files(a="1"), with_files(a="1", b="2"), "b.txt is used only by the second"),
        (with_files(a="1", b="2"), with_files(a="1"), "b.txt is used only by the first"),
        (packages("empty", "empty"), packages("empty", "edited"), "__init__.py has other contents"),
        ({}, reworded(str.upper), "wording differs in 100 of exam's problems"),
        ({}, reworded("{} Think first.".format), "share no problem.*Think first"),
    ],
)
def test_runs_that_were_tested_differently_are_refused(said, ours, theirs, named):
    store(Path(), {"base": [50]}, **ours)
    store(Path("other"), {"base": [10]}, **theirs)
    with pytest.raises(ReflectoryError, match=named):
        said("base", "other:base")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (sampled(), sampled(seed=3, batch_rows=2, top_p=1.0)),
        ({}, {"evaluation": {"max_new_tokens": 24, "top_p": 0.5}}),  # greedy replies ignore it
        (judge(), judge(concurrency=1, retries=0)),
        (own_grader("marks.py", "a"), own_grader("/elsewhere/marks.py", "b", "a")),
        ({"files": {"unused.py": ["a"]}}, {"files": {"unused.py": ["b"]}}),
    ],
)
def test_what_cannot_move_a_score_does_not_stop_a_comparison(said, ours, theirs):
    store(Path(), {"base": [50]}, **ours)
    store(Path("other"), {"base": [10]}, **theirs)
    assert "base beats other:base" in said("base", "other:base")


def test_one_seed_that_was_tested_again_under_other_settings_is_noticed(said):
    store(Path(), {"base": [50], "a": [70, 71]})
    retested = Conditions.of(PARAMS | {"precision": "bf16"}, "v1", {}, {"exam": PROBLEMS})
    retested.save(layout.RESPONSES / "a-1" / CONDITIONS)
    with pytest.raises(ReflectoryError, match="precision"):
        said("a", "base")


def test_replies_that_another_version_marked_are_marked_again(said):
    store(Path(), {"base": [50]})
    store(Path("other"), {"base": [50]}, code="v0")
    lenient = [Attempt(p.id, p.question, p.answer, "0", True, False, 5) for p in PROBLEMS]
    write_table("other" / layout.RESPONSES / "base/exam.parquet", Attempt, lenient)
    printed = said("base", "other:base")
    assert "base beats other:base on exam: +50.0" in printed and "marks 100 of" in printed


def test_released_results_are_compared_by_their_records(said):
    for name in ("old", "new"):
        shutil.copytree(RELEASED / "format_1", name)
    record = Record.load("new" / record_path("evaluate@direct-0"))
    benchmarks = read_benchmarks("new" / layout.CURATED)
    save_conditions(record, benchmarks, "new" / layout.RESPONSES / "direct-0")
    # Decoding variants, retrieval and a teacher that only names a model are all tested alike.
    for name in ("tiny", "weak", "named", "waved", "retrieving", "direct-0/repeat-1"):
        assert "cannot be told apart" in said("new:direct", f"old:{name}")

    record.params["evaluation"]["max_new_tokens"] = 4
    record.save("old" / record_path("evaluate@direct-0"))
    with pytest.raises(ReflectoryError, match="max_new_tokens is 26 in the first and 4"):
        said("new:direct", "old:direct")
    shutil.rmtree("old" / layout.RECORDS)
    with pytest.raises(ReflectoryError, match="Nothing shows how tiny"):
        said("new:direct", "old:tiny")
