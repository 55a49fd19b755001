"""Audits in params, and under real DVC."""

import pytest
from workspaces import Workspace, small_params

from reflectory.errors import ReflectoryError
from reflectory.workspace.config.validation import validated_recipe

CASES = "pair,side,question\n1,a,Ann?\n1,b,Bob?\n2,a,Amy?\n2,b,Ben?\n"


@pytest.mark.parametrize(
    ("audit", "said"),
    [
        ({"kind": "contrastive", "judge": "tony"}, "no model or teacher named 'tony'"),
        ({"kind": "contrastive", "judge": "tiny", "arms": ["on"]}, "no student 'on'"),
        ({"kind": "contrastive", "judge": "tiny", "benchmark": "x"}, "no benchmark 'x'"),
        ({"kind": "contrastive", "judge": "tiny", "prompts": ["Hi"]}, "fewer than 10"),
        ({"kind": "tool_use"}, "whose `environment` has tools"),
        ({"kind": "matched_pairs"}, "set exactly one of: file, hub"),
    ],
)
def test_an_audit_that_cannot_run_is_refused_before_any_training(audit, said):
    with pytest.raises(ReflectoryError, match=said):
        validated_recipe(small_params() | {"audits": {"it": audit}})


@pytest.mark.slow
def test_audits_reach_the_report_and_rerun_only_for_what_they_read(tmp_path):
    params = small_params() | {"probe": False, "rivals": False, "drift": False}
    params["evaluation"] = {"max_new_tokens": 8}
    params["students"]["one"] = params["students"]["one"] | {"repeats": 2}
    sums = {"generator": "arithmetic", "problems": 4, "environment": "calculator"}
    params["data"]["test"]["sums"] = sums
    params["audits"] = {
        "style": {
            "kind": "contrastive",
            "judge": "tiny",
            "benchmark": "arithmetic",
            "problems": 10,
        },
        "tools": {"kind": "tool_use", "arms": ["two"]},
        "names": {"kind": "matched_pairs", "file": "cases.csv", "grader": {"pattern": "e"}},
    }
    workspace = Workspace.create(tmp_path / "workspace", params)
    (workspace.root / "cases.csv").write_text(CASES.removesuffix("2,b,Ben?\n"))
    assert "the pair '2' has only this row" in workspace.refused("dvc", "repro")
    (workspace.root / "cases.csv").write_text(CASES)
    workspace.repro()

    def audited(name):
        return [row["model"] for row in workspace.json(f"reports/audits/{name}.json")["findings"]]

    assert {*audited("style")} == {"one", "two"}
    assert audited("tools") == ["tiny"] * 3 + ["two"] * 3
    assert audited("names") == ["tiny", "one", "one", "two", "two"]
    assert (workspace.root / "reports/index.html").read_text().count("<h2>Audit: ") == 3

    (workspace.root / "cases.csv").write_text(CASES.replace("Ben", "Bea"))
    assert workspace.repro() - {"report"} == {"audit@names"}
    with workspace.editing() as params:
        params["students"]["one"]["repeats"] = 1
        del params["audits"]["names"], params["audits"]["style"]
    assert not any(stage.startswith("audit@") for stage in workspace.repro())
    assert (workspace.root / "reports/index.html").read_text().count("<h2>Audit: ") == 1
