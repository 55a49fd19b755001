"""A user's own files, grader and hosted expert, through the whole pipeline."""

import json
import re

import manual
import pytest
from ruamel.yaml import YAML
from stand_in import completion, question_of, serving
from workspaces import CHECKOUT, Workspace, small_params

from reflectory.workspace.scheduling.sweeps import lay_out_sweep

pytestmark = pytest.mark.slow

TUTORIAL = "docs/tutorials/own-data.md"
KEY = "made-up-key-for-this-test"
WORDS = [a + b + c for a in "bdfglmnp" for b in "aeiou" for c in "krst"]
QUESTIONS = {f"Spell '{word}' backwards.": word[::-1] for word in WORDS}


def shrink(name, text):
    """The tutorial's files, with enough rows, and a tiny model in place of the download."""
    if name == "problems.csv":
        return text + "".join(f"{question},{answer}\n" for question, answer in QUESTIONS.items())
    if name == "params.yaml":
        params = YAML(typ="safe").load(text)
        params["models"]["small"] = small_params()["models"]["tiny"]
        params["students"]["trained"]["training"]["steps"] = 2
        return json.dumps(params)
    return text


@pytest.fixture
def own(tmp_path):
    workspace = Workspace.create(tmp_path / "workspace", EXPERT_KEY=KEY)
    for name, text in manual.files_of(TUTORIAL).items():
        (workspace.root / name).write_text(shrink(name, text))
    return workspace


def test_the_documented_path_ends_in_a_report_that_follows_the_grader(tmp_path, monkeypatch):
    own, output = manual.follow(TUTORIAL, tmp_path, shrink)
    assert re.findall(r'"correct": (\w+)', output) == ["true", "false"]
    assert "is empty" not in output and "MLflow missed" not in output
    snippet = re.search(
        r"```python\n(.*?)```", (CHECKOUT / "docs/how-to/tracking.md").read_text(), re.S
    )[1]
    own.run("python", "-c", snippet.replace("ARM-SEED", "trained-0"))
    assert [row["accuracy"] for row in own.json("reports/summary.json")["results"]] == [0, 0]
    (own.root / "graders.py").write_text("def check(response, answer):\n    return 1 / 0")
    assert "ZeroDivisionError" in own.run("dvc", "repro", ok=False)
    (own.root / "graders.py").write_text("def check(response, answer):\n    return True")
    reran = own.repro()
    assert {"distill@trained-0", "evaluate_start@small"} <= reran
    assert "prepare@small" not in reran

    monkeypatch.chdir(own.root)
    [point] = lay_out_sweep("s", {"data.train.mine.file": ["prob*.csv"]})
    Workspace(point).run("dvc", "repro", "curate")


def test_hosted_and_stored_experts_feed_a_student(own):
    def expert(request):
        asked.append(request.headers["Authorization"])
        right = request.body["seed"] % 2
        return completion(
            f"I turn it around. The answer is {QUESTIONS.get(question_of(request)) * right}."
            if question_of(request) in QUESTIONS
            else "I do not know."
        )

    asked, wrong = [], "I keep the letters as they are. The answer is no."
    rows = [{"problem": q, "answer": a, "generations": [wrong]} for q, a in QUESTIONS.items()]
    (own.root / "stored.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with serving(expert) as url:
        with own.editing() as params:
            hosted = {"url": url, "name": "big", "key_variable": "EXPERT_KEY"}
            params["traces"] = {
                "hosted": {"model": hosted, "problems": 10, "samples": 3},
                "stored": {"file": "stored.jsonl"},
            }
            params["mined"] = {
                "fair": {"kind": "pass_rates", "traces": "hosted"},
                "failures": {"kind": "golden_negatives", "traces": "stored"},
            }
            method = {"name": "reflect_rl", "negatives": "failures"}
            params["students"]["trained"] |= {"method": method, "pass_rates": "fair"}
        log = own.run("dvc", "repro")
    assert asked == [f"Bearer {KEY}"] * 30
    assert own.mlflow()[1]["trace@hosted"].data.metrics["cost/endpoint/tokens"] == 90
    stored = own.json("data/traces/stored/counts.json")["counts"]
    assert stored["dropped/in_test_set"] >= 98
    assert own.json("data/mined/failures/counts.json")["counts"]["kept"] == stored["attempts"]
    written = [path.read_bytes() for path in own.root.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in [log.encode(), *written])

    own.run("dvc", "repro", "--force", "--single-item", "trace@hosted")  # with the server gone
    (own.root / "stored.jsonl").write_text("\n".join(map(json.dumps, rows[1:])))
    assert {stage for stage in own.repro("trace") if "@" in stage} == {"trace@stored"}
