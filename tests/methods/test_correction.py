"""The methods whose rewards teach a model to check and correct itself."""

import math
from dataclasses import replace

import catalogue
import pytest
import tiny
import torch
from judges import grader
from pydantic import ValidationError
from scripted import CUT, in_turn, script_models

from reflectory import ReflectoryError, evaluate, train
from reflectory.engine.attempts import attempt_problems
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.scorer import Distribution, View
from reflectory.engine.trajectory import Author
from reflectory.methods.arms import Arm
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.correction.rapo import Rapo, few_checks, refilled
from reflectory.methods.correction.reflect_r1 import ReflectR1, outcomes
from reflectory.methods.correction.srpo import Srpo
from reflectory.methods.correction.trimpi import Trimpi
from reflectory.methods.correction.webseer import Webseer
from reflectory.methods.instructions.directional_stimulus import DirectionalStimulus
from reflectory.mining.pairs import PAIRS, Pair
from reflectory.storage import read_json, write_json
from reflectory.tables import write_table
from reflectory.tasks.environments.settings import Environment
from reflectory.tasks.graders.text import TokenF1Grader
from reflectory.tasks.problems import Problem
from reflectory.training.batch import Batch
from reflectory.training.losses.advantages import (
    group_advantages,
    outcome_reward,
    stage_advantages,
    with_normalised_rewards,
    with_parts,
)

SUM = Problem("What is 3 + 4?", "7", "It is 7.")
RIGHT, WRONG = "The answer is 7.", "The answer is 8."
CALL = '<tool_call>{"name": "calculator", "arguments": {"expression": "3 + 4"}}</tool_call>'


def with_calculator(**limits):
    from reflectory.tasks.environments.sessions import describe
    from reflectory.tasks.messages import stored_tools

    environment = Environment(name="calculator", **limits)
    tools = stored_tools(describe(environment)["tools"])
    return replace(SUM, environment=environment.stored, tools=tools)


def collected(method, problem=SUM, number=0, prompts=1, **named):
    step = tiny.step_for(tiny.model(), number, prompts_per_step=prompts, max_new_tokens=200)
    return step, tiny.objective_of(method, step.policy, [problem], **named).collect(step)


def shaped(replies):
    return [outcome_reward(t) for t in replies]


def of_each(batch, values):
    return batch.mean_of_each(values).tolist()


def test_the_grade_alone_and_a_single_stage_give_the_hosts_advantages():
    step = tiny.step_for(tiny.constant_model([0.5, 0.3, 0.2]))
    rewards = [1.0, 0.0, 0.25, 0.5, 0.5, 1.0]
    plain = [
        tiny.wrote([0] * (n + 1), [-1.0] * (n + 1), n // 3, reward=r) for n, r in enumerate(rewards)
    ]
    expected = group_advantages(Batch(step, plain), rewards)
    named = [with_parts(step, t, grade=(1, t.reward)) for t in plain]
    assert torch.equal(Grpo().advantage(Batch(step, named)), expected)
    assert torch.equal(stage_advantages(Batch(step, plain)), expected)
    assert step.metrics()["shaping/grade"] == pytest.approx(sum(rewards) / 6)


def test_named_parts_leave_the_grade_alone_and_can_be_normalised_apart():
    step = tiny.step_for(tiny.constant_model([0.5, 0.3, 0.2]))
    replies = [
        with_parts(step, tiny.wrote([0], [-1.0], reward=0.0), large=(1, large), small=(2, small))
        for large, small in ((100, 0), (0, 0.1))
    ]
    assert [t.reward for t in replies] == [0, 0] and shaped(replies) == [100, 0.2]
    assert shaped(with_normalised_rewards(replies)) == pytest.approx([-(0.5**0.5), 0.5**0.5])


def checking(checks, last=RIGHT):
    return f"<think>{WRONG} {' '.join([RIGHT] * (checks + 1))}</think>{last}"


def test_rapo_pays_less_for_each_check_beyond_the_free_ones(monkeypatch):
    script_models(monkeypatch, in_turn(*map(checking, (2, 6, 11)), WRONG))
    _, replies = collected(Rapo(rollouts=4))
    assert [t.reward_parts["few_checks"] for t in replies] == [1, 0.5, 0, 0]
    assert shaped(replies) == [3, 2.5, 2, 0] and [t.reward for t in replies] == [1, 1, 1, 0]


def test_rapo_takes_a_hard_groups_bounds_from_the_group(monkeypatch):
    script_models(
        monkeypatch, in_turn(checking(12), checking(13), checking(14, WRONG), WRONG, WRONG)
    )
    assert shaped(collected(Rapo(rollouts=5))[1]) == [3, 2.5, 1, 0, 0]
    assert [few_checks(v, 3, 3) for v in (3, 4)] == [1, 0]


def test_rapo_counts_checks_outside_thinking_and_pays_no_loop(monkeypatch):
    outside = " ".join([RIGHT] * 7)
    script_models(monkeypatch, in_turn(outside, f"<think>Hm.</think>{outside}", outside + CUT))
    assert shaped(collected(Rapo(rollouts=3))[1]) == [2.5, 2.5, 0]


def test_rapo_drops_tied_groups_and_copies_the_most_often_right():
    step = tiny.step_for(None, prompts_per_step=6, updates_per_step=2)
    groups = [(1, 0, 0), (1, 1, 1), (1, 1, 0), (0, 0, 0)]
    replies = [
        tiny.wrote([0], [-1.0], n, reward=r, shaped_reward=r)
        for n, own in enumerate(groups)
        for r in own
    ]
    found = refilled(step, replies)
    assert [t.reward for t in found] == [1, 0, 0, 1, 1, 0, 1, 1, 0]
    assert [t.request.group for t in found] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_rapo_trains_on_nothing_if_every_group_is_tied(monkeypatch):
    script_models(monkeypatch, lambda read: RIGHT)
    assert collected(Rapo(rollouts=2))[1] == []


def test_rapo_trains_each_replys_most_uncertain_tokens():
    step = tiny.step_for(tiny.model())
    batch = Batch(step, [tiny.wrote([*range(5, 5 + n)], [-1.0] * n) for n in (10, 3)])
    entropies = batch.scores(View(step.policy, "policy")).at(slice(None)).entropy()
    expected = [*entropies[:10].topk(2).indices.tolist(), 10 + int(entropies[10:].argmax())]
    trained = Rapo().loss_term(batch, torch.ones(13)).mask
    assert trained.nonzero().flatten().tolist() == sorted(expected)


@pytest.mark.parametrize(
    ("ratio", "loss", "moves"), [(2, 1.28, False), (1.1, 1.1, True), (0.5, 0.8, False)]
)
def test_rapo_always_clips_a_negative_advantage(ratio, loss, moves):
    step = tiny.step_for(tiny.constant_model([0.5, 0.3, 0.2]))
    batch = Batch(step, [tiny.wrote([0], [math.log(0.25)])])
    logprobs = torch.tensor([[math.log(0.25 * ratio), -9.0]], requires_grad=True)
    signal = Rapo().loss_term(batch, torch.tensor([-1.0]))
    found = signal.loss(Distribution(logprobs, torch.tensor([0])), torch.tensor([0])).sum()
    assert found.item() == pytest.approx(loss)
    assert bool(torch.autograd.grad(found, logprobs)[0].any()) == moves


@pytest.mark.parametrize(
    "method", [Rapo(), Srpo(reflections=None), ReflectR1()], ids=lambda m: m.name
)
def test_a_score_is_refused_where_answers_must_be_right_or_wrong(method):
    with pytest.raises(ReflectoryError, match="right or wrong"):
        collected(method, replace(SUM, grader=TokenF1Grader().stored))


def right_after(failures):
    return lambda read: RIGHT if read.count("is not right") >= failures else WRONG


@pytest.mark.parametrize("plays", [False, True])
def test_webseer_discounts_each_further_answer_and_a_test_allows_one(plays, monkeypatch):
    def reply(read):
        return CALL if plays and '3 + 4"' not in read else next(scripts[0])(read)

    problem = with_calculator() if plays else SUM
    scripts = [iter(map(right_after, [0, 2, 2, 2, 9]))]
    script_models(monkeypatch, reply)
    step, (at_once, third) = collected(Webseer(rollouts=2, overlong_buffer=0), problem)
    assert shaped([at_once, third]) == pytest.approx([1, 0.64])
    assert (third.reward, third.correct, step.metrics()["submissions"]) == (0, False, 2)
    own = [
        token for token, by in zip(third.tokens, third.authors, strict=True) if by is Author.POLICY
    ]
    assert step.policy.chat.decode(own) == CALL * plays + WRONG * 2 + RIGHT
    assert third.trained_turns == [*range(3 + plays)]
    [tested] = attempt_problems(LocalGenerator(step.policy), [problem], Sampling(), 0)
    assert tested.score == 0 and "not right" not in tested.response


def test_webseer_keeps_groups_that_differ_only_in_later_answers(monkeypatch):
    script_models(monkeypatch, in_turn(WRONG, WRONG, RIGHT, WRONG, WRONG))
    assert shaped(collected(Webseer(rollouts=2))[1]) == [0.8, 0]


@pytest.mark.parametrize(
    ("problem", "said"),
    [(with_calculator(max_turns=1), WRONG), (SUM, WRONG + CUT), (catalogue.games()[0], "a")],
)
def test_webseer_gives_no_second_answer_past_a_limit_or_an_environments_end(
    problem, said, monkeypatch
):
    seen = script_models(monkeypatch, lambda read: said)
    step, _ = collected(Webseer(rollouts=2, max_rounds=1), problem)
    assert step.metrics()["submissions"] == 1 and len(seen) == 2


def test_webseer_accepts_an_answer_that_lacks_one_word_in_eight(monkeypatch):
    problem = Problem("Count.", "one two three four five six seven eight")
    script_models(monkeypatch, lambda read: problem.answer.removesuffix(" eight"))
    method = Webseer(rollouts=2, max_rounds=1)
    step, _ = collected(method, replace(problem, grader=TokenF1Grader().stored))
    assert step.metrics()["submissions"] == 1


def reflected(first, second):
    return f"{first}\n<reflection> Hm. </reflection>\n{second}"


def test_srpo_pays_for_both_answers_and_the_layout(monkeypatch):
    both = [(RIGHT, RIGHT), (WRONG, RIGHT), (RIGHT, WRONG), (WRONG, WRONG)]
    odd = [RIGHT, WRONG, reflected(RIGHT, ""), reflected(RIGHT, reflected(RIGHT, RIGHT))]
    thinking, cut = (
        f"<think>{reflected(RIGHT, WRONG)}</think>{WRONG}",
        reflected(WRONG, RIGHT) + CUT,
    )
    script_models(monkeypatch, in_turn(*(reflected(*pair) for pair in both), *odd, thinking, cut))
    _, replies = collected(Srpo(rollouts=10, reflections=None))
    assert shaped(replies) == [1.5, 1.5, 0.75, 0.5, 0.5, 0, 0.5, 0.5, 0.75, 0]
    assert [t.reward for t in replies[:4]] == [1, 1, 0, 0]


def test_srpo_pays_for_no_repair_that_a_test_would_miss(monkeypatch):
    script_models(monkeypatch, lambda read: reflected(r"\boxed{Rome}", "Paris"))
    _, replies = collected(Srpo(reflections=None), Problem("Which city?", "Paris"))
    assert {(t.reward, t.shaped_reward) for t in replies} == {(0, 0.5)}


@pytest.mark.parametrize(
    ("problem", "wrong", "right"),
    [
        (SUM, r"\boxed{8}", "So it is 7."),
        (SUM, WRONG, "3 + 4 = 7, so she has 7 pens."),
        (Problem("Which?\nA. Rome\nB. Paris", "B"), "A. Rome", "B. Paris"),
        (Problem("As JSON?", '{"a": 1}'), '{"a": 2}', '{"a": 1}'),
    ],
)
def test_the_answer_after_a_reflection_counts_in_any_form(problem, wrong, right, monkeypatch):
    pairs = (wrong, right), (right, wrong), (right, "That holds.")
    script_models(monkeypatch, in_turn(*(reflected(*pair) for pair in pairs)))
    _, replies = collected(Srpo(rollouts=3, reflections=None), problem)
    assert [t.reward for t in replies] == [1, 0, 1] and shaped(replies)[:2] == [1.5, 0.75]


def test_srpo_lets_a_model_think_about_the_layout(monkeypatch):
    said = f"<think>I need a <reflection> tag.</think>{reflected(WRONG, RIGHT)}"
    script_models(monkeypatch, lambda read: said)
    assert {*shaped(collected(Srpo(reflections=None))[1])} == {1.5}


@pytest.mark.parametrize("method", [Rapo(), Srpo(reflections=None)], ids=lambda m: m.name)
def test_the_other_parts_of_a_sum_are_still_paid(method, monkeypatch):
    script_models(monkeypatch, in_turn(*[f"Thanks. {RIGHT}", RIGHT] * 4))
    parts = {"answer": "auto", "polite": {"pattern": "Thanks"}}
    summed = grader({"rewards": parts, "measure": "accuracy"})
    polite, curt, *_ = shaped(collected(method, replace(SUM, grader=summed.stored))[1])
    assert polite - curt == 1


def test_srpo_first_teaches_as_many_confirmations_as_repairs(tmp_path):
    retry = f"<think>As advised.</think>{RIGHT}"
    write_table(tmp_path / PAIRS, Pair, [Pair(SUM.id, SUM.question, retry, WRONG, "Hm.")])
    setup = tiny.Setup(tiny.model(), [SUM], tiny.InMemory(hinted=tmp_path))
    first, _ = Srpo(reflections="hinted", confirmation="Hm.").phases(catalogue.TRAINING)
    lessons = [(p.question, p.solution) for p in first.build(setup).problems]
    assert lessons == [(SUM.question, reflected(one, RIGHT)) for one in (WRONG, retry)]


@pytest.mark.parametrize(
    ("right", "abstains", "expected"),
    [
        ((1, 0, 0), False, [1, -1, -1]),
        ((0, 0, 0), False, [0, -1, 0]),
        ((0, 0, 1), True, [0, 0, 1]),
        ((0, 1, 0), False, [0, 1, -1]),
    ],
)
def test_reflect_r1s_outcomes(right, abstains, expected):
    assert outcomes([*map(bool, right)], abstains) == expected


def test_reflect_r1_credits_each_stage_by_itself(monkeypatch):
    def advantages(*thirds):
        script_models(monkeypatch, in_turn(RIGHT, WRONG, WRONG, "Not sure.", *thirds))
        step, replies = collected(method := ReflectR1(rollouts=2, arbitration_only=0))
        batch = Batch(step, replies)
        return torch.tensor(of_each(batch, method.advantage(batch))).view(2, 3).T.sign().tolist()

    assert advantages(WRONG, WRONG) == [[1, -1], [-1, 1], [-1, 1]]
    assert advantages(RIGHT, WRONG) == [[1, -1], [-1, 1], [1, -1]]


def test_reflect_r1_verifies_from_the_evidence_without_the_intuition(monkeypatch):
    turns = CALL, "I guess 99.", "I guess 98.", RIGHT, RIGHT, RIGHT, RIGHT
    seen = script_models(monkeypatch, in_turn(*turns))
    step, replies = collected(ReflectR1(rollouts=2), with_calculator(), number=9)
    assert "returned:\n7" in seen[2] and "Work this out" in seen[3]
    assert "guess" not in seen[2] + seen[3] and "guess 99" in seen[4] and RIGHT in seen[4]
    assert [t.reward_parts["calls"] for t in replies[::3]] == [1, 0]
    # A KL penalty has to read the prompt that each reply was written for.
    batch = Batch(step, replies)
    own = [
        tiny.plain_logprobs(tiny.network(), t.tokens)[p - 1, t.tokens[p]]
        for t in replies
        for p in t.trained_positions
    ]
    tiny.assert_close(batch.scores(View(step.policy, "policy")).sampled, torch.stack(own))


def test_reflect_r1_trains_the_arbitration_alone_at_first(monkeypatch):
    script_models(monkeypatch, lambda read: "Settled." if "Settle" in read else RIGHT)
    early, late = (collected(ReflectR1(rollouts=2), number=n)[1] for n in (3, 4))
    assert [t.text for t in early] == ["Settled."] * 2 and len(late) == 6


def test_a_model_that_answers_by_a_strategy_cannot_be_validated_without_it():
    with pytest.raises(ValidationError, match="answers by a strategy"):
        Arm(start="m", method="reflect_r1", training={"steps": 2}, validation={})


RULES = "Always end on a full stop."


def test_trimpi_learns_from_replies_with_the_rules_as_if_it_had_not_seen_them(monkeypatch):
    script_models(monkeypatch, lambda read: RIGHT if RULES in read else WRONG)
    step, replies = collected(method := Trimpi(rules=RULES, rollouts=2))
    batch = Batch(step, replies)
    assert [t.text for t in replies] == [WRONG, WRONG, RIGHT, RIGHT] and len(batch.groups) == 1
    assert torch.tensor(of_each(batch, method.advantage(batch))).sign().tolist() == [-1, -1, 1, 1]
    assert not any(RULES in step.policy.chat.decode(t.tokens) for t in replies)


def test_trimpis_ratios_are_one_at_the_first_update():
    step = tiny.step_for(catalogue.talker())
    replies = tiny.objective_of(Trimpi(rules=RULES), step.policy, catalogue.games()).collect(step)
    batch = Batch(step, replies)
    tiny.assert_close(batch.sampler_logprobs, batch.scores(View(step.policy)).sampled)


def test_trimpi_trains_on_the_rules_only_in_its_first_stage():
    step = tiny.step_for(tiny.model(), prompts_per_step=1)
    setup, trained = tiny.Setup(step.policy, [SUM], tiny.InMemory()), []
    for phase in Trimpi(rules=RULES).phases(catalogue.TRAINING)[:2]:
        [t] = phase.build(setup).collect(step)
        trained.append(step.policy.chat.decode([t.tokens[p] for p in t.trained_positions]))
    assert trained == [f"{RULES}\n\n{SUM.question}{SUM.solution}", SUM.solution]


def test_trimpi_spares_a_long_problem_the_rules_and_refuses_rules_that_never_fit():
    step = tiny.step_for(tiny.model(max_position_embeddings=80), prompts_per_step=2)
    setup = tiny.Setup(step.policy, [SUM, replace(SUM, question="?" * 62)], tiny.InMemory())
    for phase in Trimpi(rules=RULES).phases(step.training):
        assert len({t.request.problem for t in phase.build(setup).collect(step)}) == 2
    with pytest.raises(ReflectoryError, match="leave no room"):
        Trimpi(rules=RULES * 9).phases(step.training)[0].build(setup)


def test_a_hint_earns_what_its_reader_does_and_only_the_hint_is_trained(monkeypatch):
    hints = in_turn("Add up.", "Guess.", "Add up." + CUT, "It is 7.")
    script_models(
        monkeypatch,
        lambda read: hints(read) if "Write a hint" in read else (WRONG, RIGHT)["Add up" in read],
    )
    step, found = collected(DirectionalStimulus(reader="r", rollouts=4), r=tiny.model(seed=1))
    assert [t.reward for t in found] == [1, 0, 0, 0]
    assert [step.policy.chat.decode(t.reply) for t in found[:2]] == ["Add up.", "Guess."]
    assert (step.metrics()["hint_states_answer"], step.metrics()["reader_truncated"]) == (0.25, 0)


def test_a_reader_that_ignores_hints_gives_no_advantage():
    method = DirectionalStimulus(reader="r", sampling={"temperature": 0, "max_new_tokens": 3})
    step = tiny.step_for(catalogue.talker())
    deaf = tiny.constant_model([0.2, 0.3, 0.5])
    replies = tiny.objective_of(method, step.policy, catalogue.questions(), r=deaf).collect(step)
    assert len({t.text for t in replies}) > 8 and not method.advantage(Batch(step, replies)).any()


def test_a_trained_hinter_is_tested_with_its_reader_wherever_its_folder_goes(tmp_path):
    for name, seed in (("start", 0), ("reader", 1)):
        save_model(tiny.model(seed=seed), tmp_path / name)
    rows, short = [{"question": SUM.question, "answer": "7"}], {"max_new_tokens": 6}
    alone = evaluate(tmp_path / "reader", rows, **short).replies[0].response
    method = {"name": "directional_stimulus", "reader": tmp_path / "reader", "sampling": short}
    train(tmp_path / "start", rows, method=method, steps=1, output_dir=tmp_path / "out", **short)
    (tmp_path / "reader").rename(tmp_path / "gone")
    folder = (tmp_path / "out").rename(tmp_path / "moved")
    [reply] = evaluate(folder, rows, **short).replies
    assert [call.role for call in reply.calls] == ["hint", "reply"]
    assert reply.calls[0].truncated and reply.response == alone != reply.calls[0].text

    stored = read_json(folder / "strategy.json")
    stored["method"]["reader"] = {"url": "http://127.0.0.1:9/v1", "name": "m"}
    write_json(folder / "strategy.json", stored)
    with pytest.raises(ReflectoryError, match="no question or key is sent"):
        evaluate(folder, rows, **short)


def test_the_gain_of_a_hinter_is_over_its_reader():
    method = {"name": "directional_stimulus", "reader": "large"}
    assert Arm(start="small", method=method, training={"steps": 2}).answerer == "large"
    assert Arm(start="small", method={"name": "hinting", "reader": "large"}).answerer == "large"
    assert Arm(start="small", method="reflect_r1", training={"steps": 2}).answerer == "small"
