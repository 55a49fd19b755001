"""The recipe `code`, its generator, and the examples of docs/how-to/code.md."""

import json
import re
import shlex
from pathlib import Path

import manual
import pytest
from catalogue import talker
from typer.main import get_command
from workspaces import Workspace, params_of, smoke_params

from reflectory import ReflectoryError, load_problems
from reflectory.engine.loading.pretrained import save_model
from reflectory.tables import read_table
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.graders.base import Grade
from reflectory.tasks.graders.dispatch import grade
from reflectory.tasks.grading.code import code_in
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.functions import TEMPLATES, generate_functions
from reflectory.workspace.cli.main import app
from reflectory.workspace.config.checks import check_recipe, require_readable_data

PAGE = "docs/how-to/code.md"
sandboxed = pytest.mark.usefixtures("needs_sandbox")


@pytest.fixture(autouse=True)
def beside_the_pages_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in manual.files_of(PAGE).items():
        Path(name).write_text(text)


def test_generated_solutions_pass_and_test_problems_are_never_trained_on():
    train, test = generate_functions(400, 0, False), generate_functions(120, 1, True)
    assert train == generate_functions(400, 0, False) != generate_functions(400, 1, False)
    assert len({problem.id for problem in train + test}) == 520
    assert len({problem.question.split("`")[1] for problem in test}) == len(TEMPLATES)
    for problem in test:  # the generator's own code, which needs no sandbox
        exec(code_in(problem.solution) + "\n".join(json.loads(problem.row)["test_list"]), {})
    with pytest.raises(ReflectoryError, match="`problems` cannot be 5,000"):
        generate_functions(5000, 0, False)


@sandboxed
def test_the_generators_problems_are_graded_by_their_tests():
    problems = load_problems(generator="functions", problems=2)
    replies = [problems[0].solution, problems[0].solution]
    assert grade(problems, replies) == [Grade(1.0), Grade(0.0)]


@sandboxed
def test_curation_keeps_the_tests_of_mbpps_layout_and_shows_only_the_first():
    tests = ["assert triple(4) == 12", "assert triple(331) == 993"]
    row = {"text": "Triple it.", "code": "def triple(n):\r\n  return 3 * n", "test_list": tests}
    Path("mbpp.jsonl").write_text(json.dumps(row))
    columns = {"question": ["text", "test_list.0"], "solution": "code"}
    source = {"file": "mbpp.jsonl", "columns": columns, "grader": "code"}
    curate(DataSettings(test={"mbpp": source}), Path("curated"))
    [problem] = read_table(Path("curated/test/mbpp.parquet"), Problem)
    assert problem.question == f"Triple it.\n\n{tests[0]}"
    hard_coded = "def triple(n): return 12"
    assert grade([problem] * 2, [problem.solution, hard_coded]) == [Grade(1.0), Grade(0.0)]


@sandboxed
def test_check_refuses_a_file_whose_tests_it_cannot_find():
    def check(grader):
        params = smoke_params()
        params["data"]["train"] = {"mine": {"file": "problems.jsonl", "grader": grader}}
        Workspace(Path()).write_params(params)
        require_readable_data(check_recipe())

    check("code")
    with pytest.raises(ReflectoryError, match=r"data.train.mine: 2 of 2 .* none under checks"):
        check({"name": "code", "tests": "checks"})


@sandboxed
def test_the_pages_examples(capsys):
    [command] = [block for block in manual.blocks("sh", PAGE) if block.marked("run by")]
    get_command(app)(shlex.split(command.text)[1:], standalone_mode=False)
    assert capsys.readouterr().out == '{"correct": true}\n' * 2
    save_model(talker(), Path("model"))
    [example] = manual.blocks("python", PAGE)
    code = re.sub(r'"HuggingFaceTB/\S+"', '"model"', example.text)
    exec(re.sub(r"(steps|tokens)=\d+", r"\1=1", code), variables := {})
    assert (variables["trained"].folder / "config.json").is_file()


@pytest.mark.slow
@sandboxed
def test_the_recipe_runs_to_a_verdict_on_a_tiny_model(tmp_path):
    params, tiny = params_of("code"), smoke_params()["models"]["tiny"]
    params["data"]["test"]["functions"]["problems"] = 12
    params["data"]["validation_problems"] = 4
    params["models"]["small"] = tiny
    params["students"]["tested"]["training"] |= {"steps": 2, "prompts_per_step": 2}
    workspace = Workspace.create(tmp_path / "workspace", params)
    workspace.run("reflectory", "check")
    workspace.run("dvc", "repro")
    results = json.loads((workspace.root / "reports/summary.json").read_text())["results"]
    assert "gain" in next(row for row in results if row["name"] == "tested")
