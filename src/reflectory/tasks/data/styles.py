"""What the questions of one set have in common.

No language is understood here. An instruction is known by how many questions share it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise, takewhile

from reflectory.tasks.data.questions import Question, Tokens, is_slight, length_in_words

MANY = 3  # questions. What so many of a set share may be its standard wording.
FRAME_SAMPLE = 1000
FEW_KINDS = 5
ANY_NUMBER = "#"

Pair = tuple[str, str]  # of neighbouring tokens


class Style:
    def __init__(self, questions: Iterable[Question]) -> None:
        distinct = [*dict.fromkeys(questions)]
        texts = [*dict.fromkeys(q.tokens for q in distinct[:: len(distinct) // FRAME_SAMPLE + 1])]
        self.frame = _Frame.of(texts)
        # The lists of options that each text comes with. Those that have none have an empty set.
        self.stems: dict[tuple[Tokens, ...], set[frozenset[Tokens]]] = defaultdict(set)
        for question in map(self.frame.removed_from, distinct):
            self.stems[question.sentences] |= {question.options} - {frozenset()}
        self.sentences = Counter(sentence for stem in self.stems for sentence in set(stem))

    @cached_property
    def pairs(self) -> Counter[Pair]:
        return Counter(pair for stem in self.stems for pair in set(pairwise(chain(*stem))))


@dataclass(frozen=True)
class _Frame:
    """The tokens that most questions of a set open and close with."""

    opening: Tokens
    closing: Tokens  # from the last token backwards

    @classmethod
    def of(cls, texts: Sequence[Tokens]) -> "_Frame":
        """Its numbers may vary, as a label's do, if what it holds are problems of many kinds.

        Around problems of one kind it is their template, and its numbers are their quantities.
        """
        loose = cls._common_to(texts, numbers_vary=True)
        within = {_without_numbers(text[loose.span(text)]) for text in texts}
        pairs = Counter(pair for text in within for pair in set(pairwise(text)))
        rare = sum(count for count in pairs.values() if count <= max(2, len(within) // 10))
        # A few kinds may as well be a few instructions, added to problems of one template.
        is_varied = len(within) > max(FEW_KINDS, len(texts) / 2) and 2 * rare > pairs.total()
        return loose if is_varied else cls._common_to(texts, numbers_vary=False)

    @classmethod
    def _common_to(cls, texts: Sequence[Tokens], numbers_vary: bool) -> "_Frame":
        backwards = [text[::-1] for text in texts]
        return cls(_usual_start(texts, numbers_vary), _usual_start(backwards, numbers_vary))

    def span(self, tokens: Tokens) -> slice:
        """What lies within it."""
        start, cut = _matched(self.opening, tokens), _matched(self.closing, tokens[::-1])
        return slice(start, len(tokens) - cut)

    def core(self, tokens: Tokens) -> slice:
        """As `span`, but a few shared words like "What is the" stay part of the question."""
        fixed = (tuple(takewhile(ANY_NUMBER.__ne__, end)) for end in (self.opening, self.closing))
        span, end = _Frame(*fixed).span(tokens), len(tokens)
        core = slice(span.start * (span.start > MANY), span.stop if span.stop < end - MANY else end)
        return core if length_in_words(tokens[core]) > MANY else slice(0, end)

    def removed_from(self, question: Question) -> Question:
        """Only whole sentences go."""
        if not (self.opening or self.closing):
            return question
        tokens = question.tokens
        span, bounds = self.span(tokens), [0, *accumulate(map(len, question.sentences))]
        start = max(place for place in bounds if place <= span.start)
        stop = min(place for place in bounds if place >= span.stop)
        if is_slight(tokens[start:stop]):
            return question
        parts = [tokens[max(a, start) : min(b, stop)] for a, b in pairwise(bounds)]
        pairs = zip(parts, question.sentences, strict=True)
        asking = frozenset(part for part, whole in pairs if part and whole in question.asking)
        return replace(question, sentences=tuple(filter(None, parts)), asking=asking)


def _without_numbers(tokens: Tokens) -> Tokens:
    return tuple([ANY_NUMBER if token[0].isdigit() else token for token in tokens])


def _usual_start(texts: Sequence[Tokens], numbers_vary: bool) -> Tokens:
    start: list[str] = []
    alike, most = texts, max(MANY, len(texts) // 2 + 1)
    while len(alike := [text for text in alike if len(text) > len(start)]) >= most:
        following = tuple(text[len(start)] for text in alike)
        [(token, count)] = Counter(following).most_common(1)
        if token[0].isdigit() and count < len(alike):
            if not numbers_vary:
                break
            following = _without_numbers(following)
            token, count = ANY_NUMBER, following.count(ANY_NUMBER)
        if count < most:
            break
        alike = [text for text, own in zip(alike, following, strict=True) if own == token]
        start.append(token)
    return tuple(start)


def _matched(start: Tokens, tokens: Tokens) -> int:
    """How many of the first tokens are as in `start`."""
    for place, (usual, token) in enumerate(zip(start, tokens, strict=False)):
        if usual != token and not (usual == ANY_NUMBER and token[0].isdigit()):
            return place
    return min(len(start), len(tokens))
