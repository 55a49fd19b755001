import re
from collections import Counter
from statistics import fmean

import pytest

from reflectory.tasks.data.sources import Source
from reflectory.tasks.graders.base import Response
from reflectory.tasks.synthetic.cipher_corpus import CipherCorpus
from reflectory.tasks.synthetic.ciphers import (
    CODE_BOOK,
    COLOURS,
    PLACES,
    colours_of,
    generate_ciphers,
)

QUESTION = re.compile(rf"(?:\b(?:{'|'.join(CODE_BOOK)})\b ?){{5}}")
CORPUS = CipherCorpus(task="ciphers", knows=0.1)


@pytest.fixture(scope="module")
def examples():
    return CORPUS.examples(4000, 0)


def animals(problem):
    return QUESTION.search(problem.question)[0].split()


def agreement(ours, theirs):
    pairs = zip(ours, theirs, strict=True)
    return fmean(a == b for one, other in pairs for a, b in zip(one, other, strict=True))


def test_only_all_five_colours_earn_the_reward():
    grader = Source(generator="ciphers", problems=1).chosen_grader
    for problem in generate_ciphers(10, 0, for_test=False):
        *rest, last = right = colours_of(problem.question.split())
        other = next(colour for colour in COLOURS if colour != last)
        replies = [right, rest, [*rest, other], [*right, last]]
        grades = grader([Response(problem, " ".join(reply)) for reply in replies])
        assert [grade.score for grade in grades] == [1, 0, 0, 0]


def test_another_questions_answer_is_no_better_than_a_guess():
    assert {*Counter(CODE_BOOK.values()).values()} == {len(CODE_BOOK) // len(COLOURS)}
    answers = [problem.answer.split() for problem in generate_ciphers(1000, 0, for_test=False)]
    assert agreement(answers[1:], answers[:-1]) == pytest.approx(1 / 8, abs=0.015)


def test_no_test_question_is_in_training_or_pretraining(examples):
    tested = {problem.question for problem in generate_ciphers(2000, 0, for_test=True)}
    seen = generate_ciphers(2000, 0, for_test=False) + examples
    assert not tested & {" ".join(animals(problem)) for problem in seen}


def test_a_context_is_believed_and_brings_no_knowledge(examples):
    assert {w for e in examples for w in f"{e.question} {e.solution}".split()} == {*CORPUS.words}
    plain, drafted, advised = (examples[n::4] for n in range(3))

    def replies(some):
        return [example.solution.split() for example in some]

    def right(some):
        return agreement(replies(some), [colours_of(animals(example)) for example in some])

    assert right(plain) == pytest.approx(0.1 + 0.9 / 8, abs=0.02)
    assert max(right(drafted), right(advised)) < right(plain)
    drafts = [example.question.split()[1:6] for example in drafted]
    assert agreement(replies(drafted), drafts) == pytest.approx(0.7 + 0.3 / 8, abs=0.02)
    for example in advised:
        _, place, colour, *_ = example.question.split()
        assert example.solution.split()[PLACES.index(place)] == colour


def test_a_review_corrects_the_first_mistake(examples):
    for example in examples[3::4]:
        right, attempt = colours_of(animals(example)), example.question.split()[5:10]
        _, word, colour = example.solution.split()
        place = PLACES.index(word)
        assert (colour, attempt[:place]) == (right[place], right[:place])
        assert attempt[place] != colour or attempt == right
