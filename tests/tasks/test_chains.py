import re
from statistics import fmean

import pytest

from reflectory.errors import ReflectoryError
from reflectory.tasks.data.sources import Source
from reflectory.tasks.graders.base import Response
from reflectory.tasks.synthetic.chain_corpus import ChainCorpus
from reflectory.tasks.synthetic.chains import Chain, Chains, apply
from reflectory.tasks.synthetic.rethinking_corpus import RethinkingCorpus
from reflectory.tasks.synthetic.tutoring_corpus import TutoringCorpus

QUESTION = re.compile(r"((?:[a-z]+\d )+)(?:none )*from (\d)")


def parsed(text):
    operations, first = QUESTION.search(text).groups()
    return Chain(tuple((word[:-1], int(word[-1])) for word in operations.split()), int(first))


def test_a_chain_is_answered_by_each_of_its_values():
    chain = Chain((("add", 3), ("mul", 7), ("flip", 2), ("sub", 4)), 4)
    assert chain.question == "add3 mul7 flip2 sub4 none none from 4"
    assert chain.values == [7, 9, 3, 9]


def test_only_the_whole_chain_earns_the_reward():
    source = Source(chains={"shortest": 6, "muls": 4, "operators": ["add"]}, problems=30)
    for problem in source.chains.generate(30, 0, for_test=False):
        assert (problem.question.count("mul"), problem.question.count("add")) == (4, 2)
        right = problem.answer
        replies = [right, right[2:], right[:-2], right[-1], f"{right} 1", f"none {right}"]
        grades = source.chosen_grader([Response(problem, reply) for reply in replies])
        assert [grade.score for grade in grades] == [1, 0, 0, 0, 0, 0]


def test_no_test_chain_is_in_training_or_pretraining():
    tested = {p.question for p in Chains().generate(2000, 0, for_test=True)}
    seen = Chains().generate(2000, 1, for_test=False) + ChainCorpus(habit=0.5).examples(4000, 2)
    assert not tested & {QUESTION.search(problem.question)[0] for problem in seen}


def test_the_corpus_has_its_planted_effects():
    examples = ChainCorpus(habit=0.8, operators=("add", "sub", "mul")).examples(8000, 0)
    used = {word for e in examples for word in f"{e.question} {e.solution}".split()}
    assert used == {word for word in ChainCorpus(habit=0).words if not word.startswith("flip")}

    def right_muls(opening):
        grades = []
        for example in examples:
            if re.match(f"{opening}{QUESTION.pattern}$", example.question):
                chain, said = parsed(example.question), list(map(int, example.solution.split()))
                steps = zip(chain.operations, [chain.first, *said], said, strict=False)
                grades += [b == a * k % 10 for (name, k), a, b in steps if name == "mul"]
        return fmean(grades)

    assert right_muls("") == pytest.approx(0.2, abs=0.03)
    assert right_muls("mind each (add|sub) ") == pytest.approx(0.2, abs=0.06)
    assert right_muls("mind each mul ") == 1
    assert 0.4 < right_muls("draft (. ){6}fix ") < 0.6


def steps_done(question, working):
    """Each operation, and whether it was done rightly on the value before it."""
    chain = parsed(question)
    said = [int(word) for word in working.split() if word.isdigit()][: len(chain.operations)]
    steps = zip(chain.operations, [chain.first, *said], said, strict=False)
    return [(operation, apply(operation, before) == after) for operation, before, after in steps]


def test_advice_is_a_partial_cure_and_only_a_hint_lifts_a_blind_spot():
    corpus = RethinkingCorpus(task="rethinking", habit=0.8, advised_habit=0.4, blind_spot="mul7")
    examples = corpus.examples(3000, 0)

    def right(opening, operand):
        asked = (e for e in examples if re.match(f"{opening}{QUESTION.pattern}$", e.question))
        steps = (step for e in asked for step in steps_done(e.question, e.solution))
        return fmean(is_right for operation, is_right in steps if operation == ("mul", operand))

    assert right("", 3) == pytest.approx(0.2, abs=0.05)
    assert right("mind each mul ", 3) == pytest.approx(0.6, abs=0.08)
    assert right("", 7) == right("mind each mul ", 7) == 0
    assert right("hint . ", 7) == pytest.approx(0.85, abs=0.08)


def test_an_examiner_takes_three_points_off_for_each_mistake():
    examples = TutoringCorpus(task="tutoring", habit=0, examiner=True).examples(400, 0)
    grades = {
        (sum(not ok for _, ok in steps_done(e.question, QUESTION.sub("", e.question))), e.solution)
        for e in examples
        if e.question.endswith("grade")
    }
    assert grades == {(0, "9"), (1, "6"), (2, "3"), (3, "0"), (4, "0")}


def test_more_chains_than_there_are_is_refused():
    with pytest.raises(ReflectoryError, match="Lower `problems`"):
        Chains(operators=("mul",), shortest=6).generate(5000, 0, for_test=True)
