"""Strategies on a real network and on an endpoint, as arms and as sources of training data."""

import json

import pytest
from stand_in import completion, question_of, serving

from reflectory import ReflectoryError, compare, evaluate, trace, train
from reflectory.api import Strategy
from reflectory.mining.pairs import read_pairs
from reflectory.mining.traces import DEMONSTRATIONS
from reflectory.tables import read_table
from reflectory.tasks.problems import Problem

ROWS = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(4)]
BRIEF = {"max_new_tokens": 6}


class Twice(Strategy):
    async def solve(self, solver):
        long = solver.keep(await solver.ask("draft")).text + "word " * 2000
        solver.keep(await solver.ask("rewrite", "{question} {a} {b}", a=long, b=long))


def test_a_draft_is_the_plain_reply_and_long_texts_are_shortened_to_fit(start):
    plain, twice = (evaluate(start, ROWS, strategy=own, **BRIEF) for own in (None, Twice))
    assert [a.draft.response for a in twice.replies] == [a.response for a in plain.replies]
    assert twice.metrics["tokens_of_all_calls"] == plain.metrics["length"] + twice.metrics["length"]
    assert all(attempt.tokens for attempt in twice.replies)
    assert compare(twice, plain).problems == len(ROWS)


def test_an_arms_folder_keeps_its_strategy_and_each_seed_samples_anew(start, tmp_path):
    vote = {"name": "majority_vote", "samples": 3}
    arms = [train(start, ROWS, method=vote, seed=n, output_dir=tmp_path / str(n)) for n in (0, 1)]
    first, second = (evaluate(arm, ROWS, **BRIEF).replies for arm in arms)
    assert first == evaluate(start, ROWS, strategy=vote, **BRIEF).replies != second
    assert len(second[0].calls) == 3


def test_no_code_is_run_on_a_folders_word(start, tmp_path):
    arm = train(start, ROWS, method="debate", output_dir=tmp_path / "arm")
    (planted := tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    stored = {"format": 1, "method": {"name": f"{planted}:Any"}}
    (arm.folder / "strategy.json").write_text(json.dumps(stored))
    with pytest.raises(ReflectoryError, match="not built in"):
        evaluate(arm, ROWS, **BRIEF)
    assert not (tmp_path / "ran").exists()
    assert evaluate(arm, ROWS, strategy=Twice(), **BRIEF).replies[0].calls


def test_what_is_no_strategy_is_refused(start):
    with pytest.raises(ReflectoryError, match=r"grpo is no strategy.*debate"):
        evaluate(start, ROWS, strategy="grpo")
    with pytest.raises(ReflectoryError, match="needs training problems"):
        evaluate(start, ROWS, strategy={"name": "guarded_revision", "pairs": "mined"})


def slow_learner(request):
    """It is right at once only on the first problem. A critique sets it right, but for the last."""
    asked = question_of(request)
    number = int(asked.split()[2])
    if "to review" in asked:
        return completion("Add one." if number else "No faults.")
    is_right = number == 0 or ("Remarks" in asked and number < 3)
    thought = "<think>As the remarks say.</think>" * ("Remarks" in asked)
    return completion(f"{thought}{number + 1 if is_right else 50 + len(asked)}")


def test_a_hosted_models_revisions_become_demonstrations_and_pairs(start, tmp_path):
    refine = {"name": "self_refine", "rounds": 1}
    with serving(slow_learner) as url:
        hosted = {"url": f"{url}/v1", "name": "slow"}
        plain, refined = (evaluate(hosted, ROWS, strategy=own) for own in (None, refine))
        folder = trace(hosted, ROWS, strategy=refine, output_dir=tmp_path / "traces")
    assert (plain.accuracy, refined.accuracy) == (0.25, 0.75)
    assert refined.metrics["tokens_of_all_calls"] == 3 * (2 + 3 + 3 + 3) / 4
    shown = read_table(folder / DEMONSTRATIONS, Problem)
    assert [(p.question, p.solution) for p in shown] == [
        (row["question"], str(row["answer"])) for row in ROWS[:3]
    ]
    pairs = [(p.question, p.solution, p.rejected) for p in read_pairs(folder)]
    assert pairs == [(ROWS[n]["question"], str(n + 1), plain.replies[n].response) for n in (1, 2)]
    method = {"name": "dpo", "traces": folder}
    steps = {"steps": 3, "learning_rate": 1e-3, "prompts_per_step": 2}
    history = train(start, ROWS, method=method, output_dir=tmp_path / "dpo", **steps).history
    assert history[-1]["loss"] < history[0]["loss"]
