"""DRIM's penalty, and the generator that ODE fits to a policy."""

import json

import catalogue
import pytest
import seeing
import tiny
from scripted import in_turn, script_judge, script_models

import reflectory
from reflectory.endpoints import Reply
from reflectory.images.references import images_in
from reflectory.methods.vision.drim import Drim
from reflectory.methods.vision.ode import Ode
from reflectory.mining.evolved import ROUNDS, Evolved, edited
from reflectory.mining.traces import PROBLEMS
from reflectory.mining.verdicts import JudgeModel
from reflectory.storage import read_json
from reflectory.tables import read_table, write_table
from reflectory.tasks.data.splits import RESERVED
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.chains import Chains
from reflectory.tasks.synthetic.scenes import Scenes
from reflectory.training.losses.advantages import outcome_reward
from reflectory.training.objective import Setup


def zoom(*edges, image=1):
    named = dict(zip(("left", "top", "right", "bottom"), edges, strict=True))
    return json.dumps({"name": "zoom", "arguments": {"image": image, **named}})


LEFT, RIGHT = zoom(0, 0, 50, 100), zoom(50, 0, 100, 100)
FLIP = json.dumps({"name": "flip", "arguments": {"image": 2}})


@pytest.mark.parametrize(
    ("turns", "expected", "crops"),
    [
        ((LEFT, LEFT, "4"), -0.1, 2),
        ((LEFT, LEFT, "3"), 1, 2),
        ((LEFT, RIGHT, "4"), 0, 2),
        ((LEFT, zoom(0, 0, 100, 100, image=2), "4"), -0.1, 2),  # the same part of the original
        ((LEFT, FLIP, "4"), 0, 1),
        ((LEFT, LEFT, RIGHT, "4"), -0.1 / 3, 3),
    ],
)
def test_drim_charges_only_wrong_episodes_for_crops_that_overlap(
    turns, expected, crops, monkeypatch
):
    row = {"question": "How many?", "answer": "3", "image": seeing.picture(1)}
    problems = reflectory.load_problems(
        [row], environment={"name": "image_bank", "max_episode_tokens": 9000}
    )
    script_models(monkeypatch, in_turn(*turns, "3"))
    step = tiny.step_for(seeing.model(), prompts_per_step=1, max_new_tokens=200)
    episode, _ = Drim(rollouts=2).objective(Setup(step.policy, problems, None)).collect(step)
    assert outcome_reward(episode) == pytest.approx(expected)
    assert step.logged["crops"] == [crops, 0]


@pytest.mark.parametrize(("question", "zooms"), [("count", 0), ("digit", 1), ("digit_sum", 2)])
def test_a_scenes_demonstration_is_what_its_zooms_really_show(question, zooms):
    source = {"scenes": {"questions": [question], "pixels": 320}, "environment": "image_bank"}
    for problem in reflectory.load_problems(**source, problems=3):
        *looking, answer, _ = problem.dialogue
        session = Session(problem)
        assert [session.step(action).observation for action in looking[::2]] == looking[1::2]
        assert answer == problem.answer and len({*images_in("".join(looking))}) == zooms


@pytest.mark.parametrize(
    "reply",
    [
        "Make it harder.",
        '{"most_shapes": 99}',
        '{"colours": 3}',
        '{"fewest_shapes": 9}',
        '{"pixels": 64}',
        "{",
    ],
)
def test_an_invalid_edit_is_refused(reply):
    with pytest.raises(ValueError):
        edited(Scenes(), reply)


def evolved(tmp_path, monkeypatch, *edits, reserved=(), **keys):
    def write(judge, questions, sampling, seed):
        asked.append(questions[0].text)
        return [Reply(next(replies), False, 1)]

    asked, replies = [], iter(edits)
    monkeypatch.setattr(JudgeModel, "write", write)
    script_judge(monkeypatch, lambda question: "checked" in question)
    write_table(tmp_path / "traces" / PROBLEMS, Problem, catalogue.questions())
    write_table(tmp_path / RESERVED, Problem, reserved)
    named = {"traces": tmp_path / "traces", "evolved": tmp_path / "evolved"}
    resources = tiny.InMemory(policy=catalogue.talker(), **named)
    resources.folders[RESERVED] = tmp_path / RESERVED
    usual = {"model": "policy", "editor": "policy", "tried": 4, "problems": 20}
    miner = Evolved(
        kind="evolved", traces="traces", sampling={"max_new_tokens": 8}, **usual, **keys
    )
    return miner.run(resources, named["evolved"]), asked, resources


def test_ode_trains_on_what_the_last_valid_settings_make(tmp_path, monkeypatch):
    edits = 'Try {"shortest": 6}.', '{"shortest": 60}', '{"answers": "last"}', "{}", "never read"
    counts, asked, resources = evolved(tmp_path, monkeypatch, *edits, chains={"shortest": 1})
    assert (counts["edits"], counts["invalid_edits"], counts["kept"], len(asked)) == (1, 2, 20, 4)
    rounds = read_json(tmp_path / "evolved" / ROUNDS)["rounds"]
    assert [one["settings"]["shortest"] for one in rounds] == [1, 6, 6, 6]
    assert sorted(rounds[0]["scores"].values()) == [-5, -5, 5]
    assert f"{rounds[1]['pass_rate']:.0%}" in asked[1] and '"shortest":6' in asked[1]
    setup = Setup(catalogue.talker(), catalogue.questions(), resources)
    for phase in Ode(problems="evolved").phases(catalogue.TRAINING):
        problems = phase.build(setup).problems
        assert len(problems) == 20 and {len(p.answer.split()) for p in problems} == {6}
        assert {p.grader for p in problems} == {catalogue.questions()[0].grader}


def test_no_reserved_problem_is_made_again(tmp_path, monkeypatch):
    evolved(tmp_path, monkeypatch, "{}", chains=Chains())
    first = read_table(tmp_path / "evolved" / PROBLEMS, Problem)
    later = tiny.InMemory(evolved=tmp_path / "evolved")
    later.reserved = first[:5]
    kept = Ode(problems="evolved").evolved(Setup(catalogue.talker(), first, later))
    assert kept == [problem for problem in first if problem not in first[:5]]
    counts, *_ = evolved(tmp_path, monkeypatch, "{}", chains=Chains(), reserved=first[:5])
    assert counts["dropped/in_test_set"] >= 5
    assert not {*first[:5]} & {*read_table(tmp_path / "evolved" / PROBLEMS, Problem)}
