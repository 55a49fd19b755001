"""Whether two questions are copies of one problem.

They are if they have the same sentences apart from additions, such as an instruction, or if one
holds most of the other's wording and all of its numbers. Their options must agree too.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise, product

from reflectory.tasks.data.questions import (
    OPERATORS,
    Question,
    Tokens,
    is_slight,
    length_in_words,
    numbers_in,
)
from reflectory.tasks.data.styles import MANY, Pair, Style

SHARED = 0.7
SHORT = 12  # words. In a question with fewer, one other word makes it another question.
FEW = 3  # tokens. So few are in many questions by chance.
NUMBER_WEIGHT = 3  # a number says as much about a problem as so many further words


class Copy:
    """A question, seen among the others of its set."""

    def __init__(self, question: Question, style: Style) -> None:
        self.whole, self.style = question, style
        self.question = style.frame.removed_from(question)
        self.sentences, self.tokens = self.question.sentences, self.question.tokens
        self.numbers = numbers_in(self.tokens)

    @cached_property
    def pairs(self) -> set[Pair]:
        return set(pairwise(self.tokens))

    @cached_property
    def standard(self) -> set[Tokens]:
        """Its sentences that are far more common than its rarest one."""
        uses = {sentence: self.style.sentences[sentence] for sentence in self.sentences}
        if max(uses.values(), default=0) < MANY:
            return set()
        rarest = max(min(uses.values()), 1)
        common = {sentence for sentence, count in uses.items() if count > 2 * rarest}
        # A problem that the set has in many versions is common too, but also stands alone there.
        places = range(len(self.sentences) + 1)
        for start, end in product(places[:MANY], places[-MANY:]):
            bare = self.sentences[start:end]
            if 0 < len(bare) < len(self.sentences) and bare in self.style.stems:
                return uses.keys() - {*bare} | (common if {*bare} - common else set())
        return common

    @cached_property
    def core(self) -> Tokens:
        """Without a shared instruction that no full stop sets off."""
        tokens = self.whole.tokens
        return min(self.tokens, tokens[self.style.frame.core(tokens)], key=len)

    @cached_property
    def spelling(self) -> str:
        return _spelt(self.tokens)

    @cached_property
    def core_spelling(self) -> str:
        return _spelt(self.core)

    @cached_property
    def telling(self) -> set[Pair]:
        """The pairs that few others of its set have."""
        few = max(MANY, len(self.style.stems) // 50)
        return {pair for pair in self.pairs if self.style.pairs[pair] <= few} or self.pairs

    @cached_property
    def is_short(self) -> bool:
        return length_in_words(tuple(first for first, _ in self.telling)) < SHORT

    @cached_property
    def needed(self) -> int:
        """How many of the telling pairs a reworded copy has."""
        return len(self.telling) if self.is_short else math.ceil(SHARED * len(self.telling))

    @cached_property
    def is_word_problem(self) -> bool:
        return len(self.numbers) > 1 and length_in_words(self.tokens) >= SHORT

    @cached_property
    def has_open_stem(self) -> bool:
        """Whether its options are the question, as after "Which of these is true?"."""
        lists = self.style.stems.get(self.sentences, set())
        if len(lists) < 2:
            return False
        # A word problem may come with several lists too, but they all hold its answer.
        return not (self.is_word_problem and frozenset.intersection(*lists))


def options_agree(one: Copy, other: Copy) -> bool:
    ours, theirs = one.question.options, other.question.options
    if one.has_open_stem or other.has_open_stem:
        return len(ours & theirs) >= max(SHARED * min(len(ours), len(theirs)), bool(ours | theirs))
    # Copies both offer the right answer. A word problem is the same whatever is offered.
    return not (ours and theirs) or bool(ours & theirs) or one.is_word_problem


def differ_by_additions(one: Copy, other: Copy) -> bool:
    """Whether the sentences that they share are the problem, and the rest was added to it."""
    copies, shared = (one, other), {*one.sentences} & {*other.sentences}
    unshared = [{*copy.sentences} - shared for copy in copies]
    own = [rest - copy.standard for copy, rest in zip(copies, unshared, strict=True)]
    asking = [copy.question.asking for copy in copies]
    asked = asking[0] & asking[1] if all(asking) else shared & (asking[0] | asking[1])
    asks_its_own = all(unshared) and (own[0] & asking[0] or own[1] & asking[1])
    if not asked and (all(asking) or asks_its_own):
        return False
    # If one has nothing of its own, it is the problem. Otherwise both must find it rare.
    judges = [copy for copy, rest in zip(copies, own, strict=True) if all(own) or not rest]
    problem = [s for s in one.sentences if s in shared and all(s not in j.standard for j in judges)]
    stands_alone = any(len(copy.sentences) == len(problem) for copy in copies)
    if not problem or (is_slight(_joined(problem)) and not stands_alone):
        return False
    rest = one.sentences[one.sentences.index(problem[0]) :]
    last = next((sentence for sentence in rest if sentence in asked), problem[-1])
    ours, theirs = (_Additions.of(copy, shared, problem[0], last) for copy in copies)
    # What follows the question mark is an instruction, unless the quantities come only there.
    is_complete = last in asked and bool(numbers_in(_joined(problem)))
    if _changes_the_problem(ours, theirs, is_complete) or _reorders_steps(problem, other):
        return False
    if not all(own):
        return True
    # Both have wording of their own, which is the problem if it outweighs what they share.
    if last not in asked:
        return _weight(problem) > min(map(_weight, own))
    before = min(_weight(own[0] & {*ours.before}), _weight(own[1] & {*theirs.before}))
    after = min(_weight(own[0] & {*ours.after}), _weight(own[1] & {*theirs.after}))
    return _weight(problem) > max(before, 0 if is_complete else after / 2)


@dataclass
class _Additions:
    """The sentences that one question has and another lacks, by where they stand."""

    before: list[Tokens]
    within: list[Tokens]
    after: list[Tokens]

    @classmethod
    def of(cls, copy: Copy, shared: set[Tokens], first: Tokens, last: Tokens) -> "_Additions":
        start, end = sorted([copy.sentences.index(first), copy.sentences.index(last)])
        parts = copy.sentences[:start], copy.sentences[start:end], copy.sentences[end:]
        return cls(*([s for s in part if s not in shared] for part in parts))


def _changes_the_problem(ours: _Additions, theirs: _Additions, is_complete: bool) -> bool:
    if (ours.within and theirs.within) or numbers_in(_joined(ours.within + theirs.within)):
        return True
    if _has_other_numbers(_joined(ours.before), _joined(theirs.before)):
        return True
    return not is_complete and _has_other_numbers(_joined(ours.after), _joined(theirs.after))


def _has_other_numbers(*texts: Tokens) -> bool:
    """Whether these two say much the same of other quantities."""
    numbers = [sorted(numbers_in(text)) for text in texts]
    if not all(numbers) or numbers[0] == numbers[1]:
        return False
    words = [{*text}.difference(*numbers) for text in texts]
    is_label = len(words[0] | words[1]) == 1 and len(numbers[0]) == 1  # "Problem 3."
    shapes = [[token[0].isnumeric() for token in text] for text in texts]
    enough = 1 if shapes[0] == shapes[1] and all(words) else min(map(len, words)) / 2
    return not is_label and len(words[0] & words[1]) >= enough


def _reorders_steps(problem: list[Tokens], other: Copy) -> bool:
    """As in "Add 3. Double 2." Where a question is asked, the rest are facts, and may move."""
    steps = [sentence for sentence in problem if len(sentence) > 1 and numbers_in(sentence)]
    return not other.question.asking and steps != [*filter({*steps}.__contains__, other.sentences)]


def is_reworded_in(known: Copy, other: Copy) -> bool:
    """Whether the other has most of its wording, and its numbers in their order."""
    if len(known.telling & other.pairs) < known.needed or length_in_words(known.tokens) <= SHORT:
        return False
    if known.is_short:  # then only standard wording may differ
        alike = len(known.pairs & other.pairs) >= SHARED * max(len(known.pairs), len(other.pairs))
        says_more = any(known.style.pairs[pair] <= MANY for pair in other.pairs - known.pairs)
        return alike and not says_more and known.numbers == other.numbers
    # In a small benchmark, an instruction may show as one only among the other's set.
    telling = known.telling.difference(*map(pairwise, other.standard))
    has_numbers = _spelt(numbers_in(known.core)) in _spelt(other.numbers)
    return has_numbers and len(telling & other.pairs) >= SHARED * len(telling) > 0


def is_whole_in(part: Copy, whole: Copy) -> bool:
    """Whether it is there word for word, even if no full stop sets it off from the rest."""
    start = whole.spelling.find(part.core_spelling)
    if start < 0 or len(part.core) <= FEW or is_slight(part.core):
        return False
    if {*part.sentences} <= {*whole.sentences}:
        return differ_by_additions(part, whole)
    before = whole.spelling[:start].split()
    end = len(before) + len(part.core)
    ends_there = end in accumulate(map(len, whole.sentences)) or part.core == whole.core
    # "What is 1 + 2" is within "What is 1 + 2 + 3", and is another question.
    if OPERATORS.intersection([*before[-1:], *(() if ends_there else whole.tokens[end : end + 1])]):
        return False
    return ends_there or _weight([part.core]) >= SHORT


def _joined(sentences: Iterable[Tokens]) -> Tokens:
    return tuple(chain.from_iterable(sentences))


def _spelt(tokens: Tokens) -> str:
    return " ".join(["", *tokens, ""]) if tokens else ""


def _weight(sentences: Iterable[Tokens]) -> float:
    tokens = _joined(sentences)
    return length_in_words(tokens) + NUMBER_WEIGHT * len(numbers_in(tokens))
