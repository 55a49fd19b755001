import itertools
import json
import random
import re

import pytest

from reflectory.errors import ReflectoryError
from reflectory.tasks.data.curation import curate
from reflectory.tasks.data.decontamination import TestProblems, near_duplicate_groups
from reflectory.tasks.data.settings import DataSettings
from reflectory.tasks.data.splits import read_split
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.arithmetic import generate_problems

WORD_PROBLEMS = [problem.question for problem in generate_problems(16, 0, for_test=False)]
FACTS = [
    "What is the capital of Peru?",
    "Which planet is closest to the sun?",
    "Who wrote the novel Middlemarch?",
    "Name the longest river in Africa.",
    "the gas that plants take from the air.",
    "In which year did the Berlin Wall fall?",
]


def with_options(question, mark="\n{}. {}", letters="ABCD", order=1):
    options = random.Random(question).sample(range(100), 4)[::order]
    return question + "".join(map(mark.format, letters, options))


ADDITIONS = {
    "nothing": lambda q, n: q,
    "number": lambda q, n: f"{n + 1}. {q}",
    "bracket": lambda q, n: f"[{n + 300}] {q}",
    "label": lambda q, n: f"**Problem {n + 70}:** {q}",
    "long label": lambda q, n: f"Spring exam 2019, part {n + 2}: {q}",
    "short label": lambda q, n: f"Q{n + 500}. {q}",
    "identifier": lambda q, n: f"ID-{n * 37 + 1000} | {q}",
    "marks": lambda q, n: f"[{n % 4 + 1} marks] You have {n + 10} minutes. {q}",
    "rounding": lambda q, n: f"{q} Round to 2 decimal places.",
    "reasoning": lambda q, n: (
        f"{q}\nPlease reason step by step, and put the answer in \\boxed{{}}."
    ),
    "preface": lambda q, n: f"You have 3 tries and 60 seconds for this one.\n\n{q}",
    "asked": lambda q, n: f"Can you help me with this?\n{q}\nAnswer:",
    "run-on": lambda q, n: f"Work out in under 50 words {q}",
    "options": lambda q, n: with_options(q),
    "reordered": lambda q, n: with_options(q, " ({}) {}", "abcd", -1),
    "listed": lambda q, n: f"{q}\nChoices: " + ", ".join(sorted(with_options(q).split()[-7::2])),
    "all": lambda q, n: f"Be exact.\n{n + 9}) {with_options(q, order=-1)}\nGive 1 letter.".upper(),
}


def kept(train, test):
    guard = TestProblems(map(Problem, test))
    guard.expect(train)
    return [q for q in train if not guard.objection_to(Problem(q))]


@pytest.mark.parametrize("questions", [WORD_PROBLEMS, FACTS], ids=["word problems", "facts"])
def test_copies_are_found_whatever_is_added_to_either(questions):
    changed = {
        name: [add(q, n) for n, q in enumerate(questions)] for name, add in ADDITIONS.items()
    }
    leaks = {(a, b): kept(changed[a], changed[b]) for a, b in itertools.product(changed, repeat=2)}
    assert {pair: left[0] for pair, left in leaks.items() if left} == {}


@pytest.mark.parametrize("questions", [WORD_PROBLEMS, FACTS], ids=["word problems", "facts"])
def test_other_problems_with_the_same_additions_are_kept(questions):
    for add in ADDITIONS.values():
        changed = [add(q, n % 3) for n, q in enumerate(questions)]
        for tested in (1, len(changed) // 2):
            assert kept(changed[tested:], changed[:tested]) == changed[tested:]


@pytest.mark.parametrize(
    ("question", "label", "instruction", "options"),
    [
        ("小明有{}个苹果，吃了3个，还剩几个？", "第5题：", "请保留2位小数。", "A．4 B．9 C．1"),
        (
            "りんごが{}個あります。3個食べると残りは何個ですか。",
            "問12 ",
            "20字以内で答えよ。",
            "①4 ②9",
        ),
        ("มีส้ม {} ผล กินไป 3 ผล เหลือกี่ผล", "ข้อ 4. ", " ตอบภายใน 2 บรรทัด", "\nก. 4\nข. 9"),
        (
            "У Оли {} груш. Она съела 3. Сколько осталось?",
            "№ 8. ",
            " Дайте 1 ответ.",
            "\nА) 4\nБ) 9",
        ),
        ("राम के पास {} आम हैं। उसने 3 खाए। कितने बचे?", "प्रश्न 6: ", " 2 वाक्य लिखें।", " (a) 4 (b) 9"),
        ("مع علي {} أقلام وأعطى 3. كم بقي معه؟", "٤- ", " أجب في 2 سطر.", "\n1) 4\n2) 9"),
    ],
)
def test_copies_are_found_in_any_script(question, label, instruction, options):
    def forms(number):
        asked = question.format(number)
        return [asked, label + asked, asked + instruction, asked + options]

    for tested in forms(12):
        assert kept(forms(12), [tested]) == []
        assert [kept([other], [tested]) for other in forms(12)] == [[]] * 4
        assert kept(forms(14), [tested]) == forms(14)
    assert near_duplicate_groups(forms(12) + forms(14)) == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Factorise 84. Show all of your work.", "Factorise 90. Show all of your work."),
        ("5 friends share 30 plums. How many each?", "6 friends share 30 plums. How many each?"),
        ("Sam is 7. How old is he in 3 years?", "Sam is 9. How old is he in 3 years?"),
        ("Al has 9 figs. He eats 2. How many are left?", "Al has 9 figs. How many are left?"),
        ("Al has 9 figs and 2 pears. How many figs?", "Al has 9 figs and 2 pears. How old is he?"),
        ("Start at 4. Add 3. Multiply by 2.", "Start at 4. Multiply by 2. Add 3."),
        ("What is their mean? They are 3 and 4.", "What is their mean? They are 5 and 8."),
        ("Can I change my PIN?", "Can I change my PIN abroad?"),
        ("12 + 7 + 1 = ?", "3 + 12 + 7 + 1 = ?"),
        ("Expand (x + a)(y + b)(z + c) fully.", "Expand (x + a)(y + b)(2z + c) fully."),
        (
            "Which is true?\nA. Cats bark\nB. Fish swim",
            "Which is true?\nA. Ice is hot\nB. Bees fly",
        ),
        ("Given:\n1. x is 3\n2. y is 4\nWhat is xy?", "Given:\n1. x is 3\n2. y is 5\nWhat is xy?"),
        ("中国的首都是哪一个城市？", "法国的首都是哪一个城市？"),
        ("小明有五个苹果，吃了三个，还剩几个？", "小明有八个苹果，吃了三个，还剩几个？"),
        ("Какой город является столицей Австрии?", "Какой город является столицей Австралии?"),
        ("🙂", "🙁"),
    ],
)
def test_different_problems_that_look_alike_stay_apart(one, other):
    assert kept([one], [other]) and kept([other], [one])
    assert near_duplicate_groups([one, other]) == [0, 1]


INSTRUCTIONS = " Round to 2 decimal places.", " Give your answer in 3 digits.", " Show all work."


@pytest.mark.parametrize(
    "template",
    ["What is {} + {}?", "{} * {} =", "Solve 3x + {} = {}", "小明有{}个苹果，吃了{}个，还剩几个？"],
)
@pytest.mark.parametrize(
    "add",
    [
        lambda q, n: q + INSTRUCTIONS[n % 3],
        lambda q, n: f'<problem id="{n}">{q}</problem>',
        lambda q, n: f"[2019 Cup, round {n}] {q}",
        lambda q, n: f"{q} [{n % 4 + 2} marks]",
    ],
    ids=["instructions", "tags", "source", "marks"],
)
@pytest.mark.parametrize("tested", [3, 12])
def test_short_problems_of_one_template_are_found_with_additions(template, add, tested):
    bare = [template.format(20 + 3 * n, 90 - n) for n in range(20)]
    added = [add(question, n) for n, question in enumerate(bare)]
    assert kept(bare, added[:tested]) == bare[tested:]
    assert kept(added, bare[:tested]) == added[tested:]


def test_long_runs_of_one_thing_take_no_long_search():
    for run in ("\n", " ", "*", "1-", "a) ", "字", " [", "<abc "):
        assert not kept([f"Count this. {run * 30_000} Go on."], [f"Count this. {run * 30_000}"])


def test_under_a_shared_stem_the_options_are_the_question():
    def asked(n, order=1):
        options = [f"{word} {n} is even" for word in ("Row", "Seat", "Page")] + ["None of these"]
        lines = map("\n{}. {}".format, "ABCD", options[::order])
        return "Which of the following is true?" + "".join(lines)

    train = [asked(n) for n in range(100)]
    for tested in (1, 50):
        assert kept(train, [f"{n}. {asked(n, -1)}" for n in range(tested)]) == train[tested:]
    assert near_duplicate_groups([*train, asked(7, -1)]) == [*range(100), 7]


def test_copies_within_a_benchmark_share_a_group():
    numbered = [f"{n}. {WORD_PROBLEMS[n % 5]}" for n in range(100)]
    assert near_duplicate_groups(numbered) == [*range(5)] * 20
    for questions in (WORD_PROBLEMS, FACTS):
        changed = [add(q, n) for add in ADDITIONS.values() for n, q in enumerate(questions)]
        assert near_duplicate_groups(changed) == [*range(len(questions))] * len(ADDITIONS)


def test_numbers_in_the_shared_sentences_of_a_template_are_quantities():
    template = "A box holds {} eggs. {} buys 2 boxes. Take away {} and count the rest."
    names = "Ana", "Bo", "Cy", "Di", "Ed", "Flo"
    questions = [template.format(*v) for v in itertools.product(range(5, 12), names, (1, 3))]
    random.Random(0).shuffle(questions)
    tested = [re.findall(r"\d+", question) for question in questions[:12]]
    others = [q for q in questions if re.findall(r"\d+", q) not in tested]
    assert kept(others, questions[:12]) == others
    assert len(set(near_duplicate_groups(questions))) >= 7 * 2


def test_a_number_that_follows_one_of_several_wordings_is_the_problem():
    wordings = [f"{fact} Work on this number. Number: {{}}" for fact in FACTS]
    questions = [wording.format(n) for n in range(20) for wording in wordings]
    assert kept(questions[30:], questions[:30]) == questions[30:]


def test_problems_with_other_quantities_never_share_a_group():
    questions = [problem.question for problem in generate_problems(2000, 0, for_test=True)]
    groups = near_duplicate_groups(questions)
    quantities = {(g, *re.findall(r"\d+", q)) for g, q in zip(groups, questions, strict=True)}
    assert len(quantities) == len(set(groups)) > 1950


def test_curation_keeps_out_the_questions_of_a_multiple_choice_benchmark(tmp_path):
    def curated(train):
        test = [{"question": q, "choices": [11, 12, 13], "answer": "B"} for q in WORD_PROBLEMS[:8]]
        files = {}
        for name, rows in {"train": [{"question": q} for q in train], "test": test}.items():
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            files[name] = {"a": {"file": str(tmp_path / f"{name}.jsonl")}}
        curate(DataSettings(**files), tmp_path)
        return {problem.question for problem in read_split(tmp_path, "train")}

    assert curated(WORD_PROBLEMS) == set(WORD_PROBLEMS[8:])
    with pytest.raises(ReflectoryError, match="8 dropped as near_test_problem"):
        curated(WORD_PROBLEMS[:8])
