"""The example in docs/how-to/own-method.md."""

import re
from pathlib import Path

import catalogue
import pytest
from pydantic import ValidationError
from ruamel.yaml import YAML

from reflectory.methods.arms import Arm

PAGE = (Path(__file__).parents[2] / "docs/how-to/own-method.md").read_text()
CODE, PARAMS = (re.search(rf"```{kind}\n(.*?)```", PAGE, re.S)[1] for kind in ("python", "yaml"))
ARM = YAML(typ="safe").load(PARAMS)["students"]["mine"]


def test_the_example_is_short_and_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("best_of.py").write_text(CODE)
    arm, resources = Arm(**ARM), catalogue.tiny.InMemory(weak=catalogue.talker(seed=1))
    history = (
        catalogue.trainer(arm.expanded_phases(), catalogue.questions(), resources, tmp_path)
        .run()
        .history
    )
    assert len(CODE.splitlines()) < 40
    assert all(step["loss/near"] > 0 > step["loss/policy"] for step in history)
    assert [reference.name for reference in arm.references()] == ["tiny", "weak"]


def test_it_can_be_given_private_context_and_be_a_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = re.findall(r"```python\n(.*?)```", PAGE, re.S)[1]
    code = CODE.replace("self.rollouts)", "self.rollouts, guides=(tell_the_teacher,))")
    code = code.replace("self.teacher))", "self.teacher), TEACHER)")
    offers = re.search(r"`(offers = .*?)`", PAGE)[1]
    Path("told.py").write_text(f"from reflectory.api import Hook\n{guide}{code}\n    {offers}\n")
    host = ARM["method"] | {"name": "told.py:BestOf"}
    arm = Arm(**ARM | {"method": {"name": "pilot_commit", "host": host, "at_least": 0}})
    resources = catalogue.tiny.InMemory(weak=catalogue.talker(seed=1))
    trainer = catalogue.trainer(arm.expanded_phases(), catalogue.questions(), resources, tmp_path)
    assert {(*one["contexts"],) for one in trainer.run().specimens} == {("teacher",)}


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (None, "there is no file 'best_of.py'"),
        ("def (", "could not be loaded: SyntaxError"),
        (CODE.replace("class BestOf", "class BestOff"), "no Method named 'BestOf'.*BestOff"),
        (CODE.replace("def objective", "def other"), "must define `objective`"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(code, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if code:
        Path("best_of.py").write_text(code)
    with pytest.raises(ValidationError, match=reason):
        Arm(**ARM)


@pytest.mark.slow
def test_it_runs_under_dvc_and_an_edit_reruns_only_its_arm(smoke, tmp_path):
    workspace = smoke.copy(tmp_path / "copy")
    (workspace.root / "best_of.py").write_text(CODE)
    with workspace.editing() as params:
        params["students"]["mine"] = ARM
    assert {"distill@mine-0", "report"} <= workspace.repro()
    assert "mine (best_of.py:BestOf)" in workspace.run("reflectory", "results")

    (workspace.root / "best_of.py").write_text(CODE.replace("weight=self.pull", "weight=1"))
    assert {s for s in workspace.repro("distill") if "@" in s} == {"distill@mine-0"}
