"""Each strategy's control flow, with a scripted model."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import CUT, PROBLEM, Script, roles, solved

from reflectory.api import Problem, ReflectoryError, Strategy, Written
from reflectory.engine.chat.templates import ChatSettings
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.methods.asking import Ask
from reflectory.methods.base import all_methods, find_method
from reflectory.methods.strategies.constitution import scores_in
from reflectory.methods.strategy import Preparation
from reflectory.methods.strategy_traces import revision_of
from reflectory.mining.pairs import PAIRS, Pair
from reflectory.tables import write_table
from reflectory.tasks.grading.agreement import by_answer

STRATEGIES = [
    name
    for name, kind in all_methods().items()
    if issubclass(kind, Strategy) and not (kind.needs_episodes or kind.adds_context)
    if name not in ("hinting", "regime_pruning")  # which need a model or a map, and have own tests
]


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("reply", ["", "It is 4.", f"It is{CUT}", "1. Add\n2. Count\nyes", "1 1 1"])
def test_it_ends_on_a_reply_and_never_sees_the_reference(name, reply):
    attempt, prompts = solved(name, reply)
    assert attempt.response == reply.removesuffix(CUT) and attempt.correct is False
    assert len(prompts) == len(attempt.calls) <= find_method(name)().most_calls
    assert all(PROBLEM.question in prompt and PROBLEM.answer not in prompt for prompt in prompts)
    assert not any("{" in prompt for prompt in prompts)
    # Nor does it act on the grade.
    assert solved(name, reply, problem=Problem(PROBLEM.question, "4"))[1] == prompts


def test_all_problems_share_each_batch_and_the_draft_has_the_plain_seed():
    script = Script(*["1"] * 3, "No faults.", "Wrong.", "Wrong.", "2", "2", "No faults.")
    problems = [Problem(f"Question {n}", "2") for n in range(3)]
    made = find_method("self_refine")().attempts(script, problems, Sampling(temperature=0), 5)
    assert [size for size, _, _ in script.batches] == [3, 3, 2, 2]
    assert script.batches[0][2] == 5 and len({seed for *_, seed in script.batches}) == 4
    assert [(a.draft.correct, a.correct) for a in made] == [(False, False), *[(False, True)] * 2]
    assert [attempt.problem_id for attempt in made] == [problem.id for problem in problems]


def test_the_vote_takes_the_commonest_answer_and_keeps_each_smaller_vote():
    votes = ["So 4.", f"4{CUT}", "She has 9173 pens.", "\\boxed{9,173}", f"4{CUT}"]
    attempt, prompts = solved("majority_vote", *votes, samples=5)
    assert prompts == [PROBLEM.question] * 5
    assert (attempt.response, attempt.correct, attempt.tokens) == (votes[2], True, 4)
    assert [attempt.after_calls(n).correct for n in range(1, 6)] == [False] * 3 + [True] * 2
    assert [call.unusable for call in attempt.calls] == [False, True, False, False, True]


def test_the_vote_samples_even_in_a_greedy_test():
    find_method("majority_vote")().attempts(
        script := Script("4"), [PROBLEM], Sampling(temperature=0), 0
    )
    assert script.batches == [(8, 0.7, 0)]


@pytest.mark.parametrize(
    ("question", "replies", "groups"),
    [
        ("How much?", ["\\boxed{1/2}", "It is 3.", "The answer is 0.5."], [[0, 2], [1]]),
        ("How much?", ["2 + 5 = 7", "<think>8?</think>Ben has 7 pens.", "8"], [[0, 1], [2]]),
        ("How much?", ["No, wait. The answer is 5.", "5"], [[0, 1]]),
        ("Which?\nA. 12\nB. 15", ["B", "The answer is (B) 15.", "15", "A. 12"], [[0, 1, 2], [3]]),
        ("Is 7 prime?", ["Yes, because 7 has 2 factors.", "yes", "No."], [[0, 1], [2]]),
        ("Capital?", ["Paris", "The capital is Paris.", "Rome", "paris."], [[0, 1, 3], [2]]),
        ("Can you count?", [f"Yes, I can help. Tom has {n} pens." for n in (12, 18)], [[0], [1]]),
        ("Is 7 prime?", ["Yes. It has 2 factors.", "No. It has 2 factors."], [[0], [1]]),
        ("Capital?", [f"It is {c}, which has 2 million people." for c in "XY"], [[0], [1]]),
        ("Capital?", ["Paris is its seat.", "Lyon is its seat."], [[0], [1]]),
        ("Host in 1992?", ["Madrid hosted in 1992.", "Rome hosted in 1992."], [[0], [1]]),
        ("Add 2 to 5.", ["We get 7. That is all.", "We get 8. That is all.", "7"], [[0, 2], [1]]),
        ("Weather?", [f'<call>{{"city": "{c}", "days": 3}}</call>' for c in "XYX"], [[0, 2], [1]]),
        ("Team?", ["lost_card", "Lost card", "pin", ""], [[0, 1], [2]]),
        (
            "Extract.",
            ['{"a": 1, "b": 2}', '```json\n{"b": 2, "a": 1}\n```', '{"b": 2}'],
            [[0, 1], [2]],
        ),
    ],
)
def test_replies_agree_by_their_answers(question, replies, groups):
    assert by_answer(replies, question) == groups


def test_labels_that_share_a_number_do_not_agree():
    problem = Problem("Queue?", "tier 2 billing", grader='{"name": "exact"}')
    votes = ["tier 2 bugs", "tier 2 billing", "Tier 2 billing."]
    assert solved("majority_vote", *votes, problem=problem, samples=3)[0].correct


@given(st.lists(st.text('aB 1.\n{}"$-', max_size=12), max_size=4))
def test_each_reply_votes_at_most_once_and_copies_vote_together(replies):
    groups = by_answer(replies * 2, "Q", as_text=True)
    places = [place for group in groups for place in group]
    assert len(places) == len({*places})
    assert all(n + len(replies) in group for group in groups for n in group if n < len(replies))


def test_self_refine_rewrites_on_its_critique_until_there_is_no_fault():
    replies = "<think>hm</think>12", "Count again.", "9173", "I checked. **No faults**"
    attempt, prompts = solved("self_refine", *replies)
    assert roles(attempt) == ["draft", "critique", "rewrite", "critique"]
    assert prompts[0] == PROBLEM.question and "hm" not in prompts[1]
    assert "12" in prompts[2] and "Count again." in prompts[2] and "9173" in prompts[3]
    assert (attempt.draft.response, attempt.response) == (replies[0], "9173")
    assert revision_of(attempt) == Pair(PROBLEM.id, PROBLEM.question, "9173", "12")


@pytest.mark.parametrize(
    "critique", ["No faults in step 1, but 2 is wrong.", f"Hm. No faults{CUT}"]
)
def test_words_that_only_resemble_the_signal_do_not_stop_it(critique):
    assert solved("self_refine", "12", critique, "9173", rounds=1)[0].response == "9173"


@pytest.mark.parametrize(
    ("critique", "stops"),
    [
        ("No faults found.", True),
        ("I checked the sum. There are no faults.", True),
        ("Step 1: No faults. Step 2 is wrong. Step 3: No faults.", False),
        ("No faults but one.", False),
    ],
)
def test_the_signal_may_have_a_few_words_around_it(critique, stops):
    assert (solved("self_refine", "12", critique, "9173", rounds=1)[0].response == "12") == stops


def test_only_a_rewrite_that_says_something_else_makes_a_pair():
    chat = {"problem": Problem("Hello")}
    replies = "<think>a</think>Roses.", "Wrong.", "<think>The remarks say so.</think>Roses."
    assert revision_of(solved("self_refine", *replies, rounds=1, **chat)[0]) is None
    voted, _ = solved("majority_vote", "Roses.", "Violets.", samples=3, **chat)
    assert voted.response == "Violets." and revision_of(voted) is None


def test_a_remark_comes_after_the_tool_result_that_a_problem_ends_on():
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": {}}}
    messages = [
        {"role": "user", "content": "Warm?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "18", "tool_call_id": "c", "name": "weather"},
    ]
    shown = Ask(
        Problem.from_messages(messages), "{question} Review {draft}", {"draft": "x"}
    ).shown()
    assert [m["role"] for m in shown.messages] == ["user", "assistant", "tool", "user"]
    assert shown.question == "Warm? Review x"


def test_a_rewrite_that_is_cut_off_leaves_the_draft():
    attempt, _ = solved("self_refine", "9173", "Wrong.", f"Let me see{CUT}")
    assert attempt.correct and not attempt.truncated and attempt.calls[-1].unusable
    assert revision_of(attempt) is None


def test_a_broken_draft_makes_no_pair_unless_nothing_is_graded():
    replies = "9173", "Wrong.", "12"
    assert revision_of(solved("self_refine", *replies, rounds=1)[0]) is None
    ungraded, _ = solved("self_refine", *replies, rounds=1, problem=Problem("Hello"))
    assert revision_of(ungraded).chosen == "12"


def test_pr_cot_makes_six_calls_and_its_critics_are_blind_to_each_other():
    remarks = ["alpha", "beta", "gamma", "delta"]
    attempt, prompts = solved("pr_cot", "12", *remarks, "9173")
    assert roles(attempt) == ["draft", *["critique"] * 4, "rewrite"] and attempt.correct
    assert len({*prompts[1:5]}) == 4 and not any("alpha" in prompt for prompt in prompts[:5])
    assert all(remark in prompts[5] for remark in remarks)
    assert roles(solved("pr_cot", "12", angles=[])[0]) == ["draft"]


def test_socratic_stops_at_its_coachs_signal():
    attempt, prompts = solved("socratic", "12", "Why so few?", "9173", "No questions.", "never")
    assert len(prompts) == 4 and attempt.response == "9173" and "Why so few?" in prompts[2]
    assert len(solved("socratic", *map(str, range(30)))[1]) == 21


def test_the_constitution_revises_only_on_the_principles_that_failed():
    keys = {"principles": ["Be kind.", "Be brief.", "Be right."]}
    passed, prompts = solved("constitution", "12", "5, 3, 4", "never", **keys)
    assert roles(passed) == ["draft", "score"] and passed.response == "12"
    assert all(principle in prompts[0] for principle in keys["principles"])
    failed, prompts = solved("constitution", "12", "5, 2, 4", "Too long.", "9173", **keys)
    assert [principle in prompts[2] for principle in keys["principles"]] == [False, True, False]
    assert failed.correct and "Too long." in prompts[3]
    unread, _ = solved("constitution", "12", "It is fine.", "never", **keys)
    assert unread.response == "12" and unread.calls[-1].unusable


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("Principle 1: 5\nPrinciple 2: 2\nPrinciple 3: 4", [5, 2, 4]),
        ("Here you are.\n**Principle 2:** 2/5\n**Principle 1:** 5/5\n- 3: 4 out of 5", [5, 2, 4]),
        ("1. Use at most 3 words: 5\n2. Be kind - 2\n3) 4.5", [5, 2, 4.5]),
        ("Principle 1: 5 (it has 2 steps)\nPrinciple 2: 2, as step 4 errs\n3: 4", [5, 2, 4]),
        ("4.5, 2, 4", [4.5, 2, 4]),
        ("Scores: (5, 2, 4)", [5, 2, 4]),
        ("1. Be kind.\n2. Be brief.\n3. Be right.", None),
        ("1. Use 3 words.\n2. Give 2 reasons.\n3. Name 1 source.", None),
        ("Principle 1: 5\nPrinciple 2: 2", None),
        ("Principle 1: 9\nPrinciple 2: 2\nPrinciple 3: 4", None),
        ("2 + 3 = 5", None),
        ("She has 2 and gets 3, so 5.", None),
    ],
)
def test_scores_are_read_or_else_refused(text, scores):
    assert scores_in(Written(text, False, 0), 3) == scores


def test_the_guard_retrieves_only_for_a_faulty_draft():
    memory = ["Count pens twice.", "Salt the soup.", "Pens come in boxes."]
    passed, prompts = solved("guarded_revision", "12", "It is sound. No.", memory=memory)
    assert passed.response == "12" and len(prompts) == 2 and memory[0] not in "".join(prompts)
    fixed, prompts = solved("guarded_revision", "12", "Yes.", "9173", memory=memory)
    assert fixed.correct and [text in prompts[2] for text in memory] == [True, False, True]
    assert solved("guarded_revision", "12", "Perhaps.", "never")[0].calls[-1].unusable


def test_the_guards_memory_holds_only_the_arms_training_problems(tmp_path):
    trained, other = Problem("How many pens has Ann?"), Problem("How many pens has Bo?")
    write_table(
        tmp_path / PAIRS, Pair, [Pair(p.id, p.question, "7", "8") for p in (trained, other)]
    )
    guard = find_method("guarded_revision")(pairs="mined")
    guard = guard.prepared(
        Preparation([trained], Resources({"mined": tmp_path}, ChatSettings()), None, 0)
    )
    [repair] = before = guard.memory
    assert "Ann" in repair and repair.index("8") < repair.index("7")
    assert repair in solved(guard, "12", "Yes", "9173")[1][2] and guard.memory == before


def test_a_debate_ends_as_soon_as_its_moderator_decides():
    attempt, prompts = solved("debate", "12", "No, 9173.", "9173", "never")
    assert roles(attempt) == ["draft", "opposition", "moderation"] and attempt.correct
    assert "Speaker 1: 12" in prompts[1] and "Speaker 2: No, 9173." in prompts[2]


@pytest.mark.parametrize(
    "ruling",
    [
        "Go on, it is not clear.",
        "Please go on.",
        "It is not clear, so go on.",
        "Speaker 1 is right.",
    ],
)
def test_a_ruling_that_is_no_reply_is_never_taken_for_one(ruling):
    attempt, _ = solved("debate", "12", "No.", ruling, "listed", "9173", rounds=1)
    assert attempt.correct and attempt.calls[2].unusable == ("Speaker" in ruling)


def test_after_an_undecided_debate_a_judge_reads_only_the_openings():
    rounds = [[f"for{n}", f"against{n}", "Go on."] for n in range(3)]
    attempt, prompts = solved("debate", *(s for own in rounds for s in own), "listed", "9173")
    assert len(prompts) == 11 and attempt.correct
    assert "against0" in prompts[3] and "You are Speaker 1" in prompts[3]
    assert "for1" in prompts[4] and "You are Speaker 2" in prompts[4]
    assert all(text in prompts[10] for text in ("for0", "against0", "listed"))
    assert "for1" not in prompts[9] + prompts[10]


def test_voices_deliberate_apart_before_they_read_each_other():
    first, second = ["a1", "b1", "c1"], ["a2", "b2", "c2"]
    attempt, prompts = solved("deliberation", *first, *second, "9173")
    assert len({*prompts[:3]}) == 3 and not any(v in p for v in first for p in prompts[:3])
    assert all(view in prompt for view in first for prompt in prompts[3:6])
    assert all(view in prompts[6] for view in second) and attempt.correct
    assert attempt.draft.response == "a1"


def test_self_contrast_compares_one_solution_for_each_answer():
    ways = "\n".join(f"{n}. Way {letter}" for n, letter in enumerate("abcde", 1))
    solutions = ["So 4.", "It is 4.", "Thus 4.", "So 7.", "So 9."]
    attempt, prompts = solved("self_contrast", ways, *solutions, "d1", "d2", "d3", "list", "9173")
    assert roles(attempt).count("comparison") == 3 and attempt.correct
    assert [s in prompts[-1] for s in solutions] == [True, False, False, True, True]
    assert all(d in prompts[-2] for d in ("d1", "d2", "d3")) and "list" in prompts[-1]
    agreed, _ = solved("self_contrast", ways, "So 4.", "It is 4.")
    assert roles(agreed) == ["approaches", *["solution"] * 5] and agreed.response == "So 4."


def test_with_two_answers_the_third_solution_is_the_least_alike():
    solutions = ["Add them up to get 4.", "Add them all up to get 4.", "Halving gives 4.", "7"]
    _, prompts = solved("self_contrast", "- a\n- b\n- c\n- d", *solutions, "x")
    assert [s in prompts[-1] for s in solutions] == [True, False, True, True]


def test_a_models_braces_stay_text():
    _, prompts = solved("self_refine", "{critiques} {question}", "{draft} is wrong", "1", rounds=1)
    assert "{critiques} {question}" in prompts[2] and "{draft} is wrong" in prompts[2]


def test_mistakes_in_a_strategy_of_ones_own_are_named():
    class Forgetful(Strategy):
        async def solve(self, solver):
            await solver.ask("draft")

    class Sleepy(Strategy):
        async def solve(self, solver):
            await asyncio.sleep(0)

    with pytest.raises(ReflectoryError, match="must `keep` a reply"):
        solved(Forgetful(), "1")
    with pytest.raises(ReflectoryError, match="can await only"):
        solved(Sleepy(), "1")
    with pytest.raises(ReflectoryError, match="cannot play episodes"):
        solved("debate", "1", problem=Problem("Q", environment=json.dumps({"name": "crafting"})))
