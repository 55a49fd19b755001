import json
import time
from fractions import Fraction
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectory.tasks.graders.dispatch import grade
from reflectory.tasks.grading.agreement import by_answer
from reflectory.tasks.numbers import parse_number
from reflectory.tasks.problems import Problem


def is_correct(answer, response):
    [found] = grade([Problem("", answer)], [response])
    assert found.fault is None
    return found.score == 1


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        ("12", "3 * 4 = 12 pens."),
        ("30", "He collects 6 * 5 = 30 stamps in 5 days."),
        ("15", "Gus will be 15 years old in 5 years."),
        ("7", "Adding 3 and 4 results in 7 pens."),
        ("12", "She sells the 3 pens for 12 dollars."),
        ("12", "The answer is 12. She needs 3 boxes."),
        ("12", "The answer is 3 * 4 = 12 pens in 2 boxes."),
        ("12", "To answer: first take 3.\nThen 3 * 4 = 12"),
        ("42", "#### 42\n" + "And so on, 7 times. " * 40),
        ("42", "#### Step 1\nSo it is 42"),
        ("1450000", "That makes $1,450,000.00"),
        ("-3", "It falls to −3."),
        ("0.5", r"\boxed{\frac{1}{2}}"),
        ("7", r"First \boxed{6}. No, wait: \boxed{7}"),
        ("7", "<think>6?</think>7"),
        ("025", "25"),
        ("0.6666666667", "2/3"),
        (r"\sqrt{8}", r"\boxed{2\sqrt{2}}"),
        ("Paris", "The answer is paris."),
        ("Paris", "The answer is **Paris**."),
        (r"\text{Paris}", r"\boxed{Paris}"),
        (r"\frac{1}{2}", r"The answer is $\frac{1}{2}$."),
        ("2.5", r"So she needs $2\frac12$ cups."),
        ("1000", "The answer is $1{,}000$."),
        ("1024", "The answer is $2^{10}$."),
        ("12", "The area is 12 cm^2."),
        ("90", r"It is $90^\circ$."),
        ("12", "The answer is 12, since 12 - 5 = 7."),
        ("12", "The answer is $x = 3 + 9 = 12$."),
        ("12", "#### 1. Find the total\n3+9=12\n#### 2. Conclude\nShe has 12 apples."),
        ("12", "Answer: Ben starts with 3 apples. He gets 9 more. So he has 12."),
        ("12", "Answer:\n1. Add them.\n2. That makes 12."),
        ("12", "**Answer:** After 3 days, Ben has 12 apples."),
        ("12", "The answer isn't 5; it's 12."),
        ("12", "The answer is not 10, it is 12."),
        ("12", "So she has 12, not 10."),
        ("18", "\\boxed{18}\n\nThe final answer is correct since 18 / 2 = 9."),
        ("18", "The answer is 18.\n\nTo check that this answer is correct: 18 / 2 = 9."),
        ("18", "\\boxed{18}\n\nA common mistake is to say the answer is 20."),
        ("18", "\\boxed{18}\nWait, let me check: 18 / 2 = 9. Good."),
        ("18", "\\boxed{20}\n\nOops, I miscalculated. The answer is 18."),
        ("18", "The answer is 20. Wait, I made an error. It should be 18."),
        ("18", "### Answer: 18\n\nCheck: 18/2 = 9"),
        ("18", "- **Answer:** 18 (that is 9 x 2)"),
        ("18", "Janet makes **$18** per day from selling 9 eggs."),
        ("18", '{"answer": 18, "confidence": 0.9}'),
        ("-18", "The answer is negative 18."),
        ("120", "The answer is 5! = 120."),
        ("2", "That is 120 minutes or 2 hours."),
        (r"\frac{1}{3}", r"So the probability is $\frac{1}{3} \approx 0.333$."),
        ("0.33", "So it is 1/3 ≈ 0.33."),
        (r"90^\circ", r"The answer is $\pi/2$."),
        ("x^2+1", "Thus:\n\\[\nx^2+1\n\\]"),
        ("Paris", "The answer is Paris.\n\nI hope this answer is helpful!"),
        ("yes", "Yes. Both are American directors."),
        ("no", "**No**, they are not."),
        ("B", "The correct answer is B.\n\nA. Rome: this option is incorrect."),
        ("B", "✅ Answer: B"),
        ("B", "Option B is correct."),
        ("B", "So B is the correct answer."),
        ("B", "I would choose B."),
        ("B", 'The answer is "B".'),
        ("B", "The answer is B, Paris."),
        ("B", "The answer is B. Well, I hope so."),
        ("B", "B\n\nExplanation: it is the capital."),
        ("C", "The answer is B. Wait, no, it's C."),
        ("D", "The answer is D. Both A and B"),
    ],
)
def test_right_answers(answer, response):
    assert is_correct(answer, response)


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        ("12", "12 pens, less 2, is 10."),
        ("12", "112"),
        ("3", "So 5-3"),
        ("-3", "So 5-3"),
        ("8", "Eli paid 64 + 8 = 72 dollars for 8 tickets."),
        ("12", "-12"),
        ("12", "12.5"),
        ("12", ""),
        ("12", "12/0"),
        ("12", "<think>It is 12"),
        ("12", "<think>12</think>I give up."),
        ("6", r"First \boxed{6}. No, wait: \boxed{7}"),
        ("0.00000001", "0.00000002"),
        ("1", "9" * 9000),
        ("Paris", "The answer is Rome."),
        ("1", r"The answer is $\frac{1}{2}$."),
        ("2", r"The answer is $2\sqrt{3}$."),
        ("3", r"So it is $2\sqrt{3}$."),
        ("2", "The answer is 2^10."),
        ("12", "The answer is 12:30."),
        ("7", "The answer is 12, since 12 - 5 = 7."),
        (r"\frac{1}{2^{99}}", r"\boxed{\frac{1}{2^{98}}}"),
        ("2:30", r"\boxed{1:15}"),
        ("no", r"\boxed{on}"),
        ("18", "\\boxed{18}\nWait, that's wrong. It's 20."),
        *(
            ("18", f"The answer is {hedged}.")
            for hedged in (
                *("either 20 or 18", "**18** or **20**", "18 dollars or 20 dollars", "18 (or 20)"),
                *("not 18", "between 16 and 18", r"$-\$18$", "sqrt(18)", "18k", "(1, 18)", "π/18"),
            )
        ),
        ("5", r"x = \pm 5"),
        ("5", "The solutions are x = 3 and x = 5."),
        ("3", "So y = 2x + 3"),
        ("D", "Let me see.\nA. Rome - no\nD. Bern - no"),
        (r"\sqrt{8}", r"\boxed{2}"),
    ],
)
def test_wrong_answers(answer, response):
    assert not is_correct(answer, response)


@given(st.integers(-(10**12), 10**12))
def test_a_number_is_itself_however_it_is_written_and_not_its_neighbour(number):
    for written in (f"{number}", f"{number:,}", f"{number}.0"):
        assert parse_number(written) == Fraction(number)
        assert is_correct(str(number), f"So we get {written}.")
        assert not is_correct(str(number + 1), f"So we get {written}.")


@given(st.text("1245678,./-$#{}\\ A:=\n()<>?*"))
def test_noise_earns_nothing_and_hides_no_marked_answer_after_working(noise):
    assert not is_correct("90909", noise)
    assert is_correct("90909", f"{noise}\n9 * 10101 = 90909\nSo it is \\boxed{{90909}}.")


def test_agrees_with_every_flag_of_gsm8ks_model_solutions(public_data):
    checked = 0
    for line in (public_data / "gsm8k/example_model_solutions.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        answer = row["ground_truth"].rpartition("A:")[2].strip()
        for attempt in (value for value in row.values() if isinstance(value, dict)):
            assert is_correct(answer, attempt["solution"]) == attempt["is_correct"], attempt
            checked += 1
    assert checked == 5276


SAME = [
    ("5", r"5 \text{ cm}"),
    (r"5\text{ cm}", "5"),
    (r"5\text{ cm}", "50 mm"),
    ("2 hours", "120 minutes"),
    (r"864 \mbox{ inches}^2", "864"),
    (r"\$18.90", "18.9"),
    ("1800000000", "1.8 billion"),
    (r"90^\circ", "90 degrees"),
    ("90°", r"\frac{\pi}{2}"),
    (r"25\%", "25"),
    (r"25\%", "0.25"),
    ("0.25", "25%"),
    (r"\frac{1}{3}", r"0.\overline{3}"),
    (r"\frac{1}{3}", "0.333333"),
    ("0.5", "½"),
    ("1.5", r"1\frac{1}{2}"),
    (".0000672", r"6.72 \times 10^{-5}"),
    (r"10,\!080", "10080"),
    ("7", "seven"),
    ("9 (apples)", "9"),
    ("25", r"25^\circ\text{C}"),
    ("10", r"10\% \text{ increase}"),
    ("5", r"5\,\Omega"),
    ("R - r", "-r + R"),
    ("x=5", "5"),
    ("5", "x = 5"),
    ("y = 2x + 3", "y=3+2x"),
    ("y = 2x + 3", "2x - y + 3 = 0"),
    ("(x+1)^2", "x^2+2x+1"),
    (r"\frac{\sqrt2}{2}", r"\frac{1}{\sqrt{2}}"),
    (r"2\sqrt{3}", "2√3"),
    (r"3\pi", "3*pi"),
    ("6 - 5i", "-5i + 6"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)"),
    ("(1, 2)", "(x, y) = (1, 2)"),
    (r"\begin{pmatrix} 1 \\ 1/2 \end{pmatrix}", "(1, 0.5)"),
    (r"\{1, 2, 3\}", r"\{3, 1, 2\}"),
    ("1,-2", "x = -2 or x = 1"),
    (r"1 \pm \sqrt{19}", r"1 - \sqrt{19}, 1 + \sqrt{19}"),
    (r"(2,12) \cup (12,102)", "(12, 102) ∪ (2, 12)"),
    (r"(-\infty, 0]", r"x \le 0"),
    (r"x \in [-2,7]", r"-2 \le x \le 7"),
    (r"(5,\infty)", "(5, inf)"),
    ("52_8", "52_{8}"),
    (r"\text{(C)}", "C"),
    (r"\text{4:30 p.m.}", r"4:30 \text{ p.m.}"),
    ("16:30", "4:30 pm"),
    ("the Netherlands", "netherlands"),
]
DIFFERENT = [
    (r"5\text{ cm}", "5 m"),
    (r"5\text{ cm}", "5 kg"),
    ("5", "5t"),
    ("1.8", "1.8 billion"),
    (r"25\%", "2.5"),
    (r"\frac{1}{3}", "0.33"),
    (r"\pi", "3.14"),
    ("1000000", "1000001"),
    (r"10^{-30}", r"10^{-31}"),
    ("x=5", "y=5"),
    ("5", "5 or 6"),
    ("5", "5, 6"),
    ("1,-2", "1"),
    ("(1, 2)", "(2, 1)"),
    ("(1, 2)", "[1, 2]"),
    ("(1, 2]", "(1, 2)"),
    (r"(-\infty, 0]", "x < 0"),
    (r"\{1, 2\}", r"\{1, 2, 3\}"),
    (
        r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}",
        r"\begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix}",
    ),
    ("52_8", "52_9"),
    ("12:00", "1:00"),
    ("4:30 am", "4:30 pm"),
    ("x^2", "x^3"),
    ("east", "seat"),
    ("UK", "KU"),
    ("2020-01-05", "2020-05-01"),
    ("01/02/2020", "02/04/2020"),
    ("1 2 3", "3 2 1"),
    ("N2O", "NO2"),
    ("HO2", "H2O"),
    ("12B", "B12"),
    ("E4", "4E"),
    ("A1B2", "B1A2"),
    ("6", "1 2 3"),
    ("R-r", "r-R"),
    ("(1,2)", "y = 1, x = 2"),
    ("C", "B or C"),
]


@pytest.mark.parametrize(("answer", "given"), SAME)
def test_equal_answers_written_differently(answer, given):
    assert is_correct(answer, rf"So we have \boxed{{{given}}}.")


@pytest.mark.parametrize(("answer", "given"), DIFFERENT)
def test_different_answers_that_look_alike(answer, given):
    assert not is_correct(answer, rf"So we have \boxed{{{given}}}.")


PIECES = [
    "#### ",
    "#",
    " ",
    "\n",
    "Answer: ",
    r"\text{ cm }",
    r"\boxed{",
    "}",
    "$",
    "1",
    "1,",
    "a ",
    "**",
    r"\[",
    "(",
    "= ",
    "A. ",
]


@pytest.mark.parametrize("piece", PIECES)
def test_a_reply_that_loops_is_graded_in_time_that_follows_its_length(piece):
    started = time.process_time()
    for other, times in product(PIECES, (30, 2000)):
        for response in (f"{other}{piece * times}x\ny", rf"\boxed{{5{(piece + other) * times}+1}}"):
            problems = [Problem("", "18", grader='{"name": "numeric"}'), Problem("", "B")]
            assert len(grade(problems, [response] * 2)) == 2
    assert time.process_time() - started < 10


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_each_math500_solution_passes_against_its_own_answer_alone(public_data):
    rows = rows_of(public_data / "benchmarks/math500.jsonl")
    assert [row["answer"] for row in rows if not is_correct(row["answer"], row["solution"])] == []
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    passed = [
        (a["answer"], b["answer"]) for a, b in pairs if is_correct(b["answer"], a["solution"])
    ]
    assert [(own, other) for own, other in passed if own != other] == [("5", "x=5")]


def test_disagrees_with_math_cot_100_only_where_its_label_is_wrong(public_data):
    disputed = {
        (number, place): label
        for number, row in enumerate(rows_of(public_data / "graded/math_cot_100.jsonl"))
        for place, (response, label) in enumerate(zip(row["response"], row["score"], strict=True))
        if is_correct(row["answer"], response) != label
    }
    # Row 3 has 4:30 p.m. in another layout, and row 72 has 10000 for 10{,}000.
    assert disputed == dict.fromkeys([*((3, place) for place in range(8)), (72, 7)], False)


@pytest.mark.parametrize(
    ("question", "answer", "other_order", "matters"),
    [
        ("Sort 3, 1, 2.", "1, 2, 3", "3, 1, 2", True),
        ("Put pear and apple in alphabetical order.", "apple, pear", "pear, apple", True),
        ("What are the next two terms of 1, 2, 4?", "8, 16", "16, 8", True),
        ("Give the factors of 6 from smallest to largest.", "1, 2, 3, 6", "6, 3, 2, 1", True),
        ("Find a and b, respectively.", "4, 9", "9, 4", True),
        ("Ordne der Größe nach: 30, 10, 20", "10, 20, 30", "30, 10, 20", True),
        ("Arrange 3, 1, 2 by size.", "1, 2, 3", "2, 1, 3", True),
        ("Rearrange and solve x^2 = 2 - x.", "1, -2", "-2, 1", False),
        ("Solve x^2 + x = 2.", "1, -2", "-2, 1", False),
        ("Solve x^3 - 2x = 1 or 3.", "1, 2, 3", "3, 2, 1", False),
        ("Which of 7, 3, 2, 4 are prime?", "2, 3, 7", "7, 3, 2", False),
        ("Solve (x-3)(x-1)(x-2) = 0.", "1, 2, 3", "3, 1, 2", False),
        ("Find the eigenvalues of diag(3, 1, 2).", "1, 2, 3", "3, 1, 2", False),
        ("M and N halve AB and AC, respectively. What can x be?", "1, 2", "2, 1", False),
        ("The first three terms are 1, x and 4. What can x be?", "2, -2", "-2, 2", False),
        ("The terms are in ascending order. Find all x.", "1, 2", "2, 1", False),
        ("Find all x, and give them in ascending order.", "1, 2", "2, 1", True),
        ("Name the factors of 3, in no particular order.", "1, 3", "3, 1", False),
        ("Find a and b, respectively.", "a = 4, b = 9", "b = 9, a = 4", False),
        ("What must x be in order to make x^2 = 4?", "2, -2", "-2, 2", False),
        ("Give the first three terms, in any order.", "2, 3, 5", "5, 3, 2", False),
        ("Sort out which set is meant.", r"\{1, 2\}", "2, 1", False),
    ],
)
def test_a_list_keeps_its_order_if_the_question_asks_for_one(
    question, answer, other_order, matters
):
    replies = [rf"\boxed{{{said}}}" for said in (answer, other_order)]
    grades = grade([Problem(question, answer)] * 2, replies)
    assert [found.score for found in grades] == [1, not matters]


def test_a_vote_on_a_sorted_list_keeps_other_orders_apart():
    replies = [r"\boxed{1, 2, 3}", r"\boxed{3, 1, 2}", r"\boxed{1, 2, 3}"]
    assert by_answer(replies, "Sort 3, 1, 2.") == [[0, 2], [1]]
