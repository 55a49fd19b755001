"""How conversations open, and which openings are too common to belong to any one of them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from reflectory.images.references import images_in
from reflectory.tasks.data.questions import Question, is_slight, numbers_in
from reflectory.tasks.data.styles import MANY
from reflectory.tasks.problems import Problem, question_id

LONGEST_PLEASANTRY = 40  # characters

Opening = tuple[str, ...]  # the ids of a conversation's first user turns


@dataclass(frozen=True)
class UserTurn:
    text: str
    opening: Opening  # up to and including this turn
    earlier_images: str = ""

    @property
    def asked(self) -> str:
        """With all the images that it may be about."""
        return self.earlier_images + self.text

    @property
    def is_pleasantry(self) -> bool:
        """As are "Hi" and "Thank you", but not "2 + 2?"."""
        if len(self.text) > LONGEST_PLEASANTRY:  # as is any turn with an image
            return False
        tokens = Question.of(self.text).tokens
        return is_slight(tokens) and not numbers_in(tokens)


def user_turns(problem: Problem) -> list[UserTurn]:
    texts = [message["content"] for message in problem.messages if message["role"] == "user"]
    ids = tuple(map(question_id, texts))
    shown = accumulate(("".join(images_in(text)) for text in texts), initial="")
    return [UserTurn(text, ids[:n], next(shown)) for n, text in enumerate(texts, 1)]


class Openings:
    """An opening is stock if conversations take it in many directions.

    "I need help" goes on in many ways, and so do the examples of a few-shot prompt. "Summarise the
    document" is the whole of many conversations, which differ in their system prompts.
    """

    def __init__(self) -> None:
        self._next: dict[Opening, set[str]] = defaultdict(set)  # the user turns that follow it
        self._whole: dict[Opening, set[str]] = defaultdict(set)  # the problems that it is all of

    def add(self, problem: Problem) -> None:
        if problem.is_conversation:
            *earlier, last = user_turns(problem)
            for count, turn in enumerate(earlier, 1):
                self._next[turn.opening].add(last.opening[count])
            self._whole[last.opening].add(problem.id)

    def is_stock(self, opening: Opening) -> bool:
        return any(len(ways.get(opening, ())) > MANY for ways in (self._next, self._whole))
