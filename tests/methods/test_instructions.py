"""Searching for an instruction, with scripted endpoints and with a real network."""

import json
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, repeat

import catalogue
import pytest
import tiny
from stand_in import completion, question_of, serving

from reflectory import ReflectoryError, evaluate
from reflectory.api import AgentPro, Problem, PromptBridge, Rot
from reflectory.endpoints import Endpoint
from reflectory.engine.generation.generator import Completion, Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.spending import FLOPS
from reflectory.engine.trajectory import Ending
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.methods.arms import Student
from reflectory.methods.instruction_search import Bench
from reflectory.methods.instructions.rot import importance
from reflectory.methods.strategy import Preparation, StoredStrategy
from reflectory.runs.models import resources_of
from reflectory.runs.run import run_training
from reflectory.training.settings import Checkpointing

TRAIN = [Problem(f"Say {n}", str(n), domain="ab"[n % 2]) for n in range(8)]


@contextmanager
def models(*instructions):
    """`writer` gives these in turn. Told "level N", any other is right on the numbers under N."""
    script, asked = chain(instructions, repeat("level 0")), []

    def answer(request):
        name, prompt = request.body["model"], question_of(request)
        asked.append((name, prompt))
        if name == "writer":
            return completion(next(script))
        words = prompt.split()
        level = int(words[1]) if words[0] == "level" else 2
        return completion(words[-1] if int(words[-1]) < level else "no idea")

    with serving(answer) as url:
        yield (lambda name: Endpoint(url=f"{url}/v1", name=name)), asked


def prepared(method, model, problems=TRAIN):
    return method.prepared(Preparation(problems, tiny.InMemory(), model, 0))


def test_agent_pro_builds_only_on_rewrites_that_score_higher():
    script = "level 1", "level 4", "level 3", "level 4 again", "level 0", "level 6"
    with models(*script) as (hosted, asked):
        found = prepared(AgentPro(annotator=hosted("writer")), hosted("pupil"))
    reviews = [prompt for name, prompt in asked if name == "writer"]
    # After three failures from "level 4", it goes back to the empty instruction.
    parents = [review.splitlines()[1] for review in reviews[:7]]
    assert parents == ["None.", "None.", *["level 4"] * 3, "None.", "level 6"]
    assert "no idea" in reviews[0] and "Say 1\n" not in reviews[0]
    assert found.instruction == "level 6" and dict(found.tried)["level 6"] == 0.75
    assert found.annotator is None


def test_a_writer_whose_texts_never_help_leaves_the_first():
    with models("level 1", "level 3 too", "level 0") as (hosted, _):
        method = AgentPro(annotator=hosted("writer"), instruction="level 3")
        assert prepared(method, hosted("pupil")).instruction == "level 3"


def test_the_instruction_is_shown_in_a_test_and_no_test_problem_is_searched_on():
    tested = [Problem("Now say 5", "5"), TRAIN[7]]
    with models("level 6") as (hosted, asked):
        pupil, method = hosted("pupil").model_dump(), AgentPro(annotator=hosted("writer"), depth=1)
        result = evaluate(pupil, tested, strategy=method, strategy_from=TRAIN)
        with pytest.raises(ReflectoryError, match="Give `strategy_from`"):
            evaluate(pupil, tested, strategy=method)
    assert [attempt.correct for attempt in result.replies] == [True, False]
    assert [prompt for _, prompt in asked if "Say 7" in prompt] == ["level 6\n\nSay 7"]


def test_an_empty_instruction_scores_as_the_bare_model_does():
    generator, problems = LocalGenerator(catalogue.talker()), catalogue.questions()
    given = Preparation(problems, tiny.InMemory(), generator, 0)
    trial = Bench(AgentPro(sampling={"max_new_tokens": 12}), given).trial("", problems)
    assert trial.attempts == Evaluation(max_new_tokens=12).attempts(generator, problems)


def test_a_search_skips_what_does_not_fit_and_says_when_it_was_cut_off(capsys):
    problems = [Problem("word " * 3000, "1"), Problem("Short", "1")]
    brief = {"max_new_tokens": 2}
    found = prepared(
        AgentPro(sampling=brief, writing=brief), LocalGenerator(tiny.model()), problems
    )
    assert found.instruction == ""
    assert "3 of 3 replies in the search were cut off" in (said := capsys.readouterr().err)
    assert "`writing.max_new_tokens`" in said and "`sampling.max_new_tokens`" in said


def test_prompt_bridge_adapts_from_other_tasks_alone():
    script = "level 5 terse", "level 7 polite", "The target likes manners.", "Please add."
    with models(*script) as (hosted, asked):
        keys = {"source": hosted("source"), "annotator": hosted("writer"), "rounds": 1}
        method = PromptBridge(instruction="Add.", tasks=["a"], **keys)
        assert prepared(method, hosted("target")).instruction == "Please add."
    (first, compared), (second, adapted) = asked[-2:]
    assert first == second == "writer"
    assert {model for model, prompt in asked if prompt.startswith("level 5")} == {"source"}
    assert "Source: level 5 terse\nTarget: level 7 polite" in compared
    assert "manners" in adapted and "Add." in adapted
    assert not any(p.question in prompt for p in TRAIN if p.domain == "b" for _, prompt in asked)


def test_a_state_matters_if_its_best_step_stands_out():
    assert importance([0.9, 0.1]) >= Rot().threshold > importance([0.55, 0.45])


class Forking(LocalGenerator):
    """Its first line is "x" or "y" in turn, and alone decides whether the last is 7."""

    def generate(self, prompts, sampling, seed, **_):
        made = []
        for number, prompt in enumerate(prompts):
            begun = self.chat.tokenizer.decode(prompt.ids).partition("<|assistant|>")[2]
            first = begun[:1] or "xy"[number % 2]
            whole = f"{first}\nso\n{7 if first == 'x' else 8}"
            tokens = [*self.chat.encode(whole.removeprefix(begun)), self.chat.stop_ids[0]]
            made.append(Completion(tokens, [0.0] * len(tokens), Ending.STOPPED))
        return made


def test_rot_shows_its_writer_only_the_states_where_the_step_mattered():
    with models("Begin with x.") as (hosted, asked):
        method = Rot(annotator=hosted("writer"), sampling=Sampling(max_new_tokens=12))
        found = prepared(method, Forking(tiny.model()), [Problem("Pick", "7")])
    [(_, shown)] = asked
    assert "Task: Pick\nSo far: Nothing.\n- Value 1.00: x\n- Value 0.00: y\n\n" in shown
    assert shown.count("Task:") == 1 and found.instruction == "Begin with x."


@pytest.mark.parametrize("name", ["agent_pro", "rot"])
def test_an_arm_stores_its_instruction_and_is_charged_for_the_search(name, tmp_path):
    save_model(tiny.model(), start := tmp_path / "start")
    brief = {"max_new_tokens": 4}
    method = {"name": name, "instruction": "Be brief.", "sampling": brief, "writing": brief}
    folders = {"output_dir": tmp_path / "arm", "checkpoint_dir": tmp_path / "state"}
    result = run_training(
        Student(start="start", method=method),
        [replace(problem, answer="1") for problem in TRAIN[:2]],
        resources_of({"start": start}, None, None),
        seed=3,
        checkpointing=Checkpointing(),
        **folders,
    )
    [step] = result.history
    assert step[FLOPS] > 0 and step["tokens/trained"] == 0
    stored = StoredStrategy.beside(tmp_path / "arm", tiny.InMemory())
    assert stored.strategy.instruction == "Be brief."
    assert json.loads((tmp_path / "arm/strategy.json").read_text())["seed"] == 3
