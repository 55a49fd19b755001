import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reflectory.tasks.grading import is_correct
from reflectory.tasks.numbers import parse_number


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
        ("3", "So 5-3"),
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
    ],
)
def test_right_answers(answer, response):
    assert is_correct(answer, response)


@pytest.mark.parametrize(
    ("answer", "response"),
    [
        ("12", "12 pens, less 2, is 10."),
        ("12", "112"),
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


@given(st.text("0123456789,./-$#{} A:=\n"))
def test_any_reply_gets_a_grade(reply):
    assert is_correct("3", reply) in (True, False)


def test_agrees_with_every_flag_of_gsm8ks_model_solutions(public_data):
    checked = 0
    for line in (public_data / "gsm8k/example_model_solutions.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        answer = row["ground_truth"].rpartition("A:")[2].strip()
        for attempt in (value for value in row.values() if isinstance(value, dict)):
            assert is_correct(answer, attempt["solution"]) == attempt["is_correct"], attempt
            checked += 1
    assert checked == 5276
