"""Images through every stage of a real workspace."""

import shutil

import pytest
import seeing
from workspaces import Workspace

pytestmark = pytest.mark.slow


def test_they_reach_the_report_and_an_edited_one_is_curated_again(tmp_path):
    brief = {"max_new_tokens": 8}
    training = {"steps": 2, "prompts_per_step": 2, "learning_rate": 1e-2, **brief}
    source = {"file": "own/rows.jsonl", "grader": {"pattern": "[a-m]"}}
    params = {
        "seeds": [0],
        "chat": {"image_options": {"do_image_splitting": False}},
        "data": {"train": {"own": source}, "held_out_problems": 6, "validation_problems": 4},
        "models": {"seer": {"folder": "seer"}},
        "traces": {"tries": {"model": "seer", "sampling": brief}},
        "students": {"one": {"start": "seer", "method": "grpo", "training": training}},
        "probe": {"problems": 4, "total_rollouts": 16, **brief},
        "drift": False,
        "evaluation": brief,
    }
    workspace = Workspace.create(tmp_path / "workspace", params)
    seeing.furnish(workspace, pictures=20)

    assert {"trace@tries", "probe@one", "distill@one-0", "report"} <= workspace.repro()
    assert len([*workspace.root.glob("[dr]*/**/images/[0-9a-f]*")]) == 20
    page = (workspace.root / "reports/index.html").read_text()
    assert 'class="shown"' in page and "image:" not in page
    assert not workspace.repro()

    shutil.rmtree(workspace.root / "data/curated/images")
    assert not workspace.repro("curate")  # DVC has them
    seeing.picture(99).save(workspace.root / "own/3.png")
    assert workspace.repro("curate") == {"curate"}
    assert (workspace.root / "data/curated/images" / seeing.image(99)[7:-1]).exists()
