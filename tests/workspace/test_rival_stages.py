"""Rivals and drift under real DVC."""

import json

import pytest
from workspaces import Workspace, small_params

pytestmark = pytest.mark.slow


def test_starts_have_rivals_and_editing_them_tests_no_student_again(tmp_path):
    params = small_params()
    arm = params["students"]["one"]
    params["data"]["train"]["arithmetic"]["grader"] = "graders.py:check"
    del params["data"]["validation_problems"]
    params |= {
        "teachers": {"tutor": arm},
        "students": {"one": arm | {"start": "tutor", "repeats": 2, "adapter": {"merge": False}}},
        "probe": False,
        "evaluation": {"max_new_tokens": 8},
        "rivals": {"problems": 4},
    }
    workspace = Workspace.create(tmp_path / "workspace", params)
    (workspace.root / "graders.py").write_text(
        "check = lambda response, answer: answer in response"
    )
    workspace.repro()

    def rows():
        return workspace.json("reports/summary.json")["results"]

    tiny, tutor, one = rows()
    assert tiny["rival"]["name"] and tutor["rival"]["name"] and "rival" not in one
    assert "over_rival" in tutor and "over_rival" in one
    drifts = [workspace.json(f"reports/responses/{run}/drift.json")["kl"] for run in one["runs"]]
    assert one["drift"]["value"] == pytest.approx(sum(map(sum, drifts)) / (2 * 24))
    assert drifts[0] != drifts[1]
    # The start also read the training grader, which is no difference in how it was tested.
    printed = workspace.run("reflectory", "compare", "one", "tutor", "--json")
    [pair], _ = json.JSONDecoder().raw_decode(printed, printed.index("["))
    assert (pair["low"], pair["corrected_for"]) == (one["gain_low"], one["corrected_for"])

    with workspace.editing() as params:
        params["rivals"] = False
    assert workspace.repro() == {"evaluate_start@tiny", "evaluate_teacher@tutor", "report"}
    assert not any(row.keys() & {"rival", "over_rival"} for row in rows())
    with workspace.editing() as params:
        params["drift"] = False
    assert workspace.repro() == {"evaluate_teacher@tutor", "evaluate@one-0", "report"}
    assert not any("drift" in row for row in rows())
