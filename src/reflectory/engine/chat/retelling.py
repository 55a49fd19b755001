"""A student's turns, as a teacher with another chat template reads them.

Templates disagree on who opens the thinking block. The teacher must find one whole block, whether
its own prompt would have opened it, closed it, or left it to the reply.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import Author, Trajectory
from reflectory.engine.vocabulary import UNKNOWN

_OPENING_TOKENS = 12  # more than any opening marker takes


class Retelling:
    """What follows the teacher's prompt, up to the last token that the student wrote."""

    def __init__(self, written: Trajectory, student: LanguageModel, teacher: LanguageModel) -> None:
        self.tokens: list[int] = []
        self.read_before: dict[int, int] = {}  # for each position of the student's: how many tokens
        self.prefilled: str | None = None  # of the teacher's prompt
        token_map, tools = teacher.token_map(student), written.request.problem.tools

        def read(positions: Sequence[int], skipped: int = 0) -> None:
            for place, position in enumerate(positions):
                self.read_before[position] = len(self.tokens)
                token = written.tokens[position]
                token = token_map.to_teacher[token] if token_map else token
                # A token that the teacher lacks is left out, so it does not advance the position.
                if token != UNKNOWN and place >= skipped and position < len(written.tokens) - 1:
                    self.tokens.append(token)

        for heard, said in _turns(written):
            prefilled, skipped = _start([written.tokens[p] for p in said], student, teacher)
            if not heard:
                self.prefilled = prefilled
            elif (text := _observation(written, heard, student, teacher)) is None:
                read(heard)
                skipped = 0
            else:
                self.tokens += teacher.chat.observation(text, tools, prefilled)
            read(said, skipped)


def unscored_positions(
    written: Trajectory, student: LanguageModel, teacher: LanguageModel
) -> list[int]:
    """Those of opening tags that the student wrote, where the teacher's template writes its own."""
    if student.chat.format == teacher.chat.format:
        return []
    unscored: list[int] = []
    for heard, said in _turns(written):
        if not heard or _observation(written, heard, student, teacher) is not None:
            unscored += said[: _start([written.tokens[p] for p in said], student, teacher)[1]]
    return sorted({*unscored} & {*written.trained_positions})


def prefilled_for(student: LanguageModel, teacher: LanguageModel) -> str | None:
    """Of the teacher's prompt, when the two write side by side and no reply is known yet."""
    ours = student.chat.format
    if ours.thinks and not ours.prefilled:
        return ""  # the student may open the block itself
    return _start([], student, teacher)[0]


def _turns(written: Trajectory) -> Iterator[tuple[list[int], list[int]]]:
    """The positions of each reply, after those of the observation that it follows, if any."""
    heard: list[int] = []
    positions = range(written.prompt_length, len(written.tokens))
    for was_heard, run in groupby(positions, lambda p: written.authors[p] is Author.ENVIRONMENT):
        if was_heard:
            heard = list(run)
        else:
            yield heard, list(run)


def _start(
    said: Sequence[int], student: LanguageModel, teacher: LanguageModel
) -> tuple[str | None, int]:
    """What the teacher reads before this reply, and how many of its tokens that stands for."""
    ours, theirs = student.chat.format, teacher.chat.format
    if ours == theirs:
        return None, 0
    if ours.starts_open:
        return (theirs.open_start if _can_close(student, teacher) else theirs.closed_start), 0
    if opening := _opening_length(said, student):
        return (theirs.open_start, opening) if theirs.prefilled else (None, 0)
    # If both templates leave it to the reply to write a block, the teacher may miss one.
    is_expected = ours.skip and not theirs.prefilled
    return (None if is_expected else theirs.closed_start), 0


def _opening_length(said: Sequence[int], student: LanguageModel) -> int:
    """The tokens that open a thinking block, with the white space after them."""
    tokenizer, marker = student.chat.tokenizer, student.chat.format.opening.strip()
    counts = range(1, min(len(said), _OPENING_TOKENS) + 1)
    if student.chat.format.prefilled:
        return 0
    starts = {count: tokenizer.decode(said[:count]).strip() for count in counts}
    # Where the marker is ordinary text, its last token may hold the start of the thought.
    first = min((count for count in counts if starts[count].startswith(marker)), default=0)
    return max((count for count in counts if starts[count] == marker), default=first)


def _can_close(student: LanguageModel, teacher: LanguageModel) -> bool:
    """Whether the teacher has the tokens with which the student ends a thought."""
    token_map = teacher.token_map(student)
    closing = student.chat.closing([])
    return token_map is None or all(token_map.to_teacher[token] != UNKNOWN for token in closing)


def _observation(
    written: Trajectory, heard: Sequence[int], student: LanguageModel, teacher: LanguageModel
) -> str | None:
    """Its text, if the teacher's template must frame it again."""
    if student.chat.template.texts == teacher.chat.template.texts:
        return None
    place, tools = 2 * written.turns[heard[0]] + 1, written.request.problem.tools
    if place >= len(written.dialogue):
        return None
    tokens, text = [written.tokens[p] for p in heard], written.dialogue[place]
    return text if student.chat.observation(text, tools) == tokens else None
