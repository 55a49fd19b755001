from dataclasses import replace

import pytest
import tiny

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.trajectory import Ending
from reflectory.errors import ReflectoryError
from reflectory.methods.baselines.sft import Sft
from reflectory.mining.golden_negatives import GoldenNegatives, read_negatives
from reflectory.mining.skills import Analysis, Rejected, Skill, Skills, read_analysis, read_skills
from reflectory.mining.steering import Steering
from reflectory.mining.traces import ATTEMPTS, DEMONSTRATIONS, Trace, read_attempts, write_traces
from reflectory.mining.writers import answer
from reflectory.tables import read_table, write_table
from reflectory.tasks.problems import Attempt, Problem
from reflectory.training.objective import Setup


def attempt(response, correct=False, truncated=False):
    return Attempt("id", "What is 3 times 4?", "12", response, correct, truncated, 9)


def test_only_complete_wrong_attempts_become_golden_negatives(tmp_path):
    attempts = [
        attempt("3 + 4 = 7"),
        attempt("3 + 4 = 7"),
        attempt("Times means adding them, which gives 7."),
        attempt("3 * 4 = 11"),
        attempt("3 * 4 = 12", correct=True),
        attempt("3 * 4 = 12", correct=None),
        attempt("3 * 4 is", truncated=True),
        attempt("so we add 3 and " * 9),
        attempt("9" * 200),
        attempt(" "),
        attempt("The total number of apples is 7."),
        attempt(r"The final answer is \boxed{7}."),
    ]
    write_table(tmp_path / ATTEMPTS, Attempt, attempts)
    counts = GoldenNegatives(kind="golden_negatives", traces="t", per_problem=2).run(
        tiny.InMemory(t=tmp_path), tmp_path
    )
    assert read_negatives(tmp_path) == {"id": [attempts[0].response, attempts[2].response]}
    dropped = {
        "duplicate": 1,
        "surplus": 1,
        "correct": 1,
        "ungraded": 1,
        "truncated": 1,
        "degenerate": 3,
        "answer_only": 2,
    }
    assert counts == {"kept": 2, **{f"dropped/{reason}": n for reason, n in dropped.items()}}


def test_a_golden_negative_can_be_kept_without_its_thinking(tmp_path):
    write_table(tmp_path / ATTEMPTS, Attempt, [attempt("<think>Add?</think>\n3 + 4 = 7")])
    miner = GoldenNegatives(kind="golden_negatives", traces="t", with_thinking=False)
    miner.run(tiny.InMemory(t=tmp_path), tmp_path)
    assert read_negatives(tmp_path) == {"id": ["3 + 4 = 7"]}


def test_stored_demonstrations_on_problems_that_the_arm_leaves_out_are_not_imitated(tmp_path):
    own, excluded, imported = (Problem(question, solution="So.") for question in "abc")
    write_table(tmp_path / DEMONSTRATIONS, Problem, [own, excluded, imported])
    setup = Setup(tiny.model(), [own], tiny.InMemory(t=tmp_path), left_out={excluded.id})
    assert Sft(demonstrations="t").objective(setup).problems == [own, imported]


def test_a_reply_that_could_not_be_graded_is_no_failure_to_steer_from(tmp_path):
    problem = Problem("What is 3 times 4?", "12")
    graded = replace(attempt("One. Wait no. Two. End"), problem_id=problem.id)
    faulty = replace(graded, grading_fault="timeout")
    write_traces(tmp_path, [problem] * 2, [graded, faulty], {})
    miner = Steering(kind="steering", traces="t", model="m", step_ends=["."])
    assert miner.run(tiny.InMemory(t=tmp_path, m=tiny.model()), tmp_path)["reflection"] == 1


def test_a_control_gives_each_problem_anothers_failures(tmp_path):
    def mined(*attempts):
        write_table(tmp_path / ATTEMPTS, Attempt, attempts)
        miner = GoldenNegatives(
            kind="golden_negatives", traces="t", needs_working=False, shuffled=True
        )
        miner.run(tiny.InMemory(t=tmp_path), tmp_path)
        return read_negatives(tmp_path)

    a, b, c = (replace(attempt(f"{n} {n}"), problem_id=key) for n, key in enumerate("abc"))
    solved = replace(attempt("12", correct=True), problem_id="d")
    assert mined(a, b, solved, c) == {"b": ["0 0"], "c": ["1 1"], "a": ["2 2"]}
    with pytest.raises(ReflectoryError, match="only one"):
        mined(a, solved)


@pytest.mark.parametrize(
    ("reply", "ending", "expected"),
    [
        (" multiply the two numbers.", Ending.STOPPED, "Next time, multiply the two numbers."),
        (
            " multiply the two numbers. Then",
            Ending.TRUNCATED,
            "Next time, multiply the two numbers.",
        ),
        (
            " multiply the two numbers. It is 12.",
            Ending.STOPPED,
            "Next time, multiply the two numbers.",
        ),
        (
            " avoid writing 112 for products",
            Ending.STOPPED,
            "Next time, avoid writing 112 for products",
        ),
        (" you should simply say 12.0 at once.", Ending.STOPPED, Rejected("leaks_answer")),
        (" multiply the two numbers and", Ending.TRUNCATED, Rejected("malformed")),
        (
            " check twice\n\nIt is 12\n  Then  write it down. Not 12. Stop",
            Ending.STOPPED,
            "Next time, check twice\nThen write it down. Stop",
        ),
        ("", Ending.STOPPED, Rejected("malformed")),
        (" 3 + 4 = 7.", Ending.STOPPED, Rejected("malformed")),
        (" add it up and" * 9, Ending.STOPPED, Rejected("malformed")),
    ],
)
def test_parsing_a_skill(reply, ending, expected):
    found = Analysis(opening="Next time,").parse(reply, ending, attempt("7"))
    assert found == (Skill("id", False, expected) if isinstance(expected, str) else expected)


def test_the_annotator_reads_successes_and_failures_differently_and_never_the_gold_answer(tmp_path):
    episodes = [attempt(f"It is {n}", correct=n % 2 == 0) for n in range(20, 60)]
    write_table(tmp_path / ATTEMPTS, Attempt, episodes)
    analysis = Analysis(
        success="GOOD {question} {attempt}",
        failure="BAD {question} {attempt}",
        sampling={"max_new_tokens": 9, "temperature": 1},
    )
    annotator = tiny.constant_model([0.4, 0.4, 0.2])
    annotator.chat.decode = lambda tokens: " ".join(
        ["", *(["add", "halve", "stop"][t] for t in tokens)]
    )
    miner = Skills(kind="skills", traces="t", annotator="a", analysis=analysis)
    counts = miner.run(tiny.InMemory(t=tmp_path, a=annotator), tmp_path)

    lessons = read_table(tmp_path / DEMONSTRATIONS, Problem)
    assert (
        0
        < counts["from_success"]
        < counts["kept"]
        == len(lessons)
        == 40 - counts["dropped/malformed"]
        < 40
    )
    assert [lesson.solution for lesson in lessons] == read_skills(tmp_path)["id"]
    for lesson in lessons:
        assert lesson.question.startswith("BAD" if int(lesson.question[-1]) % 2 else "GOOD")
        assert "12" not in lesson.question
    assert read_analysis(tmp_path) == analysis


def test_a_trace_stores_every_attempt_and_offers_the_right_ones_for_imitation(tmp_path):
    trace = Trace(model="m", problems=1, samples=50, sampling={"max_new_tokens": 2})
    trace.run(
        [Problem("a", "a"), Problem("b", "b")],
        tiny.InMemory(m=tiny.constant_model([0.4, 0.2, 0.4])),
        tmp_path,
    )
    attempts = read_attempts(tmp_path)
    right = sum(attempt.correct for attempt in attempts)
    assert 0 < right < len(attempts) == 50
    assert read_table(tmp_path / DEMONSTRATIONS, Problem) == [Problem("a", "a", "a")] * right


def test_skills_stay_greedy_when_only_their_length_is_set():
    assert Analysis(sampling={"max_new_tokens": 16}).sampling.temperature == 0


def test_a_writer_answers_a_whole_conversation():
    turns = ("user", "Take 3."), ("assistant", "Taken."), ("user", "Add 4.")
    problem = Problem.from_messages([{"role": role, "content": text} for role, text in turns])
    model, greedy = tiny.model(), Sampling(max_new_tokens=6, temperature=0)
    [reply] = answer("m", tiny.InMemory(m=model), [problem], greedy, 0)
    prompt = model.chat.encode_messages(problem.messages, 999).ids
    [whole, alone] = tiny.sample(model, [prompt, model.chat.prompt("Add 4.", 999)], greedy, 0)
    assert model.chat.decode(whole.tokens) == reply.text != model.chat.decode(alone.tokens)
