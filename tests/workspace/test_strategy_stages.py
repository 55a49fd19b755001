"""A strategy as an arm and as a source of traces, through DVC."""

import json

import manual
import pytest
from workspaces import Workspace, small_params

pytestmark = pytest.mark.slow


def test_a_strategy_is_tested_distilled_and_run_again_after_an_edit(tmp_path):
    params, own = small_params(), "twice.py:Twice"
    params["models"]["tiny"]["warm_start"] = {"steps": 30, "learning_rate": 0.01}
    params |= {"probe": {}, "rivals": False, "seeds": [0]}
    params["data"]["train"]["arithmetic"]["grader"] = {"pattern": "."}
    params["traces"] = {"revised": {"model": "tiny", "strategy": own, "problems": 8}}
    params["traces"]["revised"]["sampling"] = {"max_new_tokens": 60}
    brief = {"sampling": {"max_new_tokens": 8}, "writing": {"max_new_tokens": 8}}
    params["students"] = {
        "twice": {"start": "tiny", "method": own},
        "advised": {"start": "tiny", "method": {"name": "agent_pro", "tries": 1, **brief}},
        "voted": {"start": "tiny", "method": {"name": "majority_vote", "samples": 3}},
        "taught": params["students"]["one"]
        | {"method": {"name": "sft", "demonstrations": "revised"}},
    }
    workspace = Workspace.create(tmp_path / "workspace", params)
    source = manual.files_of("docs/how-to/strategies.md")["twice.py"]
    (workspace.root / "twice.py").write_text(source)
    workspace.repro()

    results = json.loads((workspace.root / "reports/summary.json").read_text())["results"]
    rows = {row["name"]: row for row in results}
    assert rows["twice"]["strategy"]["calls"] == 2
    assert rows["twice"]["strategy"]["draft"] == rows["tiny"]["accuracy"]
    assert rows["twice"]["strategy"]["vote"]["name"] == "voted"
    assert "strategy" not in rows["taught"]
    assert rows["advised"]["extra_context"] and rows["advised"]["cost"]["flops"] > 0
    assert rows["taught"]["cost"]["flops_charged"] > rows["taught"]["cost"]["flops"]
    assert "| `majority_vote` | `voted`: " in workspace.run("reflectory", "claims")
    assert "after 3 calls" in workspace.run(
        "sh", "-c", "echo hi | reflectory chat voted --max-new-tokens 8"
    )

    (workspace.root / "twice.py").write_text(source.replace('"rewrite"', '"second"'))
    ran = workspace.repro()
    assert {"trace@revised", "evaluate@twice-0"} <= {*ran} and "evaluate@voted-0" not in ran
