"""Finding near-duplicates among many questions, and keeping test problems out of training."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise, product

from reflectory.images.lookalikes import Lookalikes
from reflectory.tasks.data.likeness import (
    Copy,
    differ_by_additions,
    is_reworded_in,
    is_whole_in,
    options_agree,
)
from reflectory.tasks.data.openings import Opening, Openings, UserTurn, user_turns
from reflectory.tasks.data.questions import Question, Tokens, numbers_in
from reflectory.tasks.data.styles import Pair, Style
from reflectory.tasks.problems import Problem

MOST_COPIES = 40  # a sentence that more questions have leads to none of them
SAMPLE = 20_000  # training questions are enough to learn their standard wording from
KEY_NUMBERS = 3  # so many of a question's numbers are its key in the index
EDGE = 5  # tokens
MOST_READINGS = 100  # of one question, whose images may each look like several


class _Index:
    """Finds a question's copies among those that were added.

    Questions with images are copies only if all the images of one are in the other.
    """

    def __init__(self) -> None:
        self._by_images: dict[frozenset[str], _TextIndex] = defaultdict(_TextIndex)
        self._sets_with: dict[str, set[frozenset[str]]] = defaultdict(set)

    def add(self, copy: Copy) -> None:
        self._by_images[copy.whole.images].add(copy)
        for image in copy.whole.images:
            self._sets_with[image].add(copy.whole.images)

    def copies_of(self, copy: Copy) -> list[Copy]:
        own = copy.whole.images
        with_rarest = min((self._sets_with[image] for image in own), key=len, default=set())
        sets = {own, *(frozenset([image]) for image in own), *filter(own.issubset, with_rarest)}
        indexes = filter(None, map(self._by_images.get, sets))
        return [known for index in indexes for known in index.copies_of(copy)]


class _TextIndex:
    """Finds the copies of a text without looking at all that were added."""

    def __init__(self) -> None:
        self.by_text: dict[object, list[Copy]] = defaultdict(list)
        self.by_passage: dict[object, list[Copy]] = defaultdict(list)
        self.by_numbers: dict[Tokens, dict[Pair, list[Copy]]] = defaultdict(dict)

    def add(self, copy: Copy) -> None:
        for text in {copy.whole.tokens, copy.tokens, copy.core}:
            self.by_text[text, copy.question.options if copy.has_open_stem else None].append(copy)
        for passage in self._passages(copy.question) | self._edges(copy.question):
            self.by_passage[passage].append(copy)
        # Whatever has enough of its pairs must have one of the rarest.
        rarest = sorted(copy.telling, key=lambda pair: (copy.style.pairs[pair], pair))
        by_pair = self.by_numbers[numbers_in(copy.core)[:KEY_NUMBERS]]
        for pair in rarest[: len(rarest) - copy.needed + 1]:
            by_pair.setdefault(pair, []).append(copy)

    def copies_of(self, copy: Copy) -> list[Copy]:
        same = [
            known
            for options in (None, copy.question.options)
            for text in {copy.whole.tokens, copy.tokens}
            for known in self.by_text.get((text, options), ())
        ]
        with_passage = _few(map(self.by_passage.get, self._passages(copy.question)))
        numbers = copy.numbers
        runs = {numbers[i : i + n] for i in range(len(numbers)) for n in range(1, KEY_NUMBERS + 1)}
        with_pair = _few(
            by_pair.get(pair)
            for by_pair in filter(None, map(self.by_numbers.get, [(), *runs]))
            for pair in by_pair.keys() & copy.pairs
        )
        with_edge = _few(map(self.by_passage.get, self._edges(copy.question)))
        found = chain(
            same,
            (k for k in with_edge | with_pair if is_whole_in(k, copy) or is_whole_in(copy, k)),
            (known for known in with_passage - {copy} if differ_by_additions(known, copy)),
            (known for known in with_pair - {copy} if is_reworded_in(known, copy)),
        )
        return [known for known in found if options_agree(known, copy)]

    @staticmethod
    def _passages(question: Question) -> set[object]:
        """Common sentences are still rare side by side, or beside an option."""
        sentences = question.sentences
        with_options = ((s, option) for option in question.options for s in sentences)
        return {*sentences, *pairwise(sentences), *with_options}

    @staticmethod
    def _edges(question: Question) -> set[object]:
        """Words that run into a sentence leave its other end as it was."""
        return {edge for s in question.sentences for edge in ((0, s[:EDGE]), (1, s[-EDGE:]))}


def _few(lists: Iterable[list[Copy] | None]) -> set[Copy]:
    return {copy for found in lists if found and len(found) <= MOST_COPIES for copy in found}


def near_duplicate_groups(questions: Sequence[str]) -> list[int]:
    """A group number for each question, from 0 in order of appearance. Copies share one."""
    parsed = [*map(Question.of, questions)]
    style, index = Style(parsed), _Index()
    copies = {question: Copy(question, style) for question in dict.fromkeys(parsed)}
    leaders = {copy: copy for copy in copies.values()}

    def leader(copy: Copy) -> Copy:
        while leaders[copy] is not copy:
            leaders[copy] = leaders[leaders[copy]]
            copy = leaders[copy]
        return copy

    for copy in leaders:
        index.add(copy)
    for copy in leaders:
        for other in index.copies_of(copy):
            leaders[leader(other)] = leader(copy)
    numbers: dict[object, int] = {}
    groups = (
        leader(copies[q]) if q.sentences else t for q, t in zip(parsed, questions, strict=True)
    )
    return [numbers.setdefault(group, len(numbers)) for group in groups]


class TestProblems:
    """The problems that nothing may be trained on."""

    __test__ = False

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.by_id: dict[str, Problem] = {}
        self._asked: dict[Copy, list[tuple[Problem, UserTurn]]] = {}
        self._index, self._styles = _Index(), defaultdict[str, Style](lambda: Style([]))
        self._openings, self._by_opening = Openings(), dict[Opening, Problem]()
        self._lookalikes = Lookalikes()
        self.add(problems)

    def add(self, problems: Iterable[Problem]) -> None:
        benchmarks: dict[str, dict[Question, list[tuple[Problem, UserTurn]]]] = defaultdict(dict)
        for problem in problems:
            # Worlds of different seeds differ, however alike their first messages are.
            if (
                self.by_id.setdefault(problem.id, problem) is not problem
                or problem.seed is not None
            ):
                continue
            turns = user_turns(problem)
            if problem.is_conversation:
                self._openings.add(problem)
                turns = [turn for turn in turns if not turn.is_pleasantry]
                for turn in turns:
                    self._by_opening.setdefault(turn.opening, problem)
            # The turns between these two seldom make sense without what led up to them.
            for turn in dict.fromkeys(turns[:1] + turns[-1:]):
                same = benchmarks[problem.source].setdefault(Question.of(turn.asked), [])
                same.append((problem, turn))
        for benchmark in benchmarks.values():
            style = Style(benchmark)
            self._lookalikes.add(
                image for question in benchmark for image in sorted(question.images)
            )
            for question, asked in benchmark.items():
                if question.sentences or question.images:
                    self._asked[copy := Copy(question, style)] = asked
                    self._index.add(copy)

    def expect_problems(self, problems: Sequence[Problem], source: str = "") -> None:
        """As `expect`, and also learn how the source's conversations open."""
        for problem in problems:
            self._openings.add(problem)
        said = (message for problem in problems for message in problem.messages)
        self.expect([message["content"] for message in said if message["role"] == "user"], source)

    def expect(self, questions: Sequence[str], source: str = "") -> None:
        """Learn the standard wording of a source whose questions are about to be checked."""
        sample = questions[:: len(questions) // SAMPLE + 1]
        self._styles[source] = Style(map(Question.of, sample))

    def _copies(self, text: str, source: str) -> list[tuple[Problem, UserTurn]]:
        question = Question.of(text)
        # A test problem's image may have been resized or recompressed on its way here.
        choices = [self._lookalikes.of(image) or [image] for image in sorted(question.images)]
        readings = {question.images, *map(frozenset, islice(product(*choices), MOST_READINGS))}
        copies = (Copy(replace(question, images=own), self._styles[source]) for own in readings)
        found = chain.from_iterable(map(self._index.copies_of, copies))
        return [asked for copy in found for asked in self._asked[copy]]

    def objection_to(self, problem: Problem, source: str = "") -> tuple[str, Problem] | None:
        """Why this problem may not be trained on, and the test problem at stake."""
        turns = user_turns(problem)
        if same := self.by_id.get(problem.id) or self._begun_alike(problem, turns):
            return "in_test_set", same
        telling = [turn for turn in turns if len(turns) == 1 or not turn.is_pleasantry]
        near = (
            tested
            for turn in telling
            for tested, its_turn in self._copies(turn.asked, source)
            if self._gives_away(turn, turn is telling[0], tested, its_turn)
        )
        found = min(near, key=lambda tested: tested.id, default=None)
        return ("near_test_problem", found) if found else None

    def _begun_alike(self, problem: Problem, turns: list[UserTurn]) -> Problem | None:
        """A test problem that this one goes on from, or that opens with the same user turns."""
        is_stock = self._openings.is_stock
        for part in problem.earlier_replies() if problem.is_conversation else ():
            if same := self.by_id.get(part.id):
                so_far = user_turns(part)
                if not (is_stock(so_far[-1].opening) and all(t.is_pleasantry for t in so_far)):
                    return same
        alike = (self._by_opening.get(t.opening) for t in turns if not is_stock(t.opening))
        return next(filter(None, alike), None)

    def _gives_away(self, turn: UserTurn, is_first: bool, tested: Problem, its: UserTurn) -> bool:
        """Two turns may be copies and yet ask different things, as "Make it shorter" does."""
        if not tested.is_conversation:
            return True
        if self._openings.is_stock(its.opening) or self._openings.is_stock(turn.opening):
            return False
        return is_first or (len(its.opening) == 1 and its.text == tested.question)
