"""Aligning a student's turns with a teacher, which may have another chat template.

Templates disagree on who opens the thinking block. The teacher must find one whole block, whether
its own prompt would have opened it, closed it, or left it to the reply.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import has_images
from reflectory.engine.trajectory import Author, Trajectory
from reflectory.engine.vocabulary import UNKNOWN

_OPENING_TOKENS = 12  # more than any opening marker takes


class Alignment:
    """The ids that the teacher reads after its prompt, up to the student's last token."""

    def __init__(
        self, trajectory: Trajectory, student: LanguageModel, teacher: LanguageModel
    ) -> None:
        self.tokens: list[int] = []
        # For each position of the student's: how many of `tokens` the teacher has read by then.
        self.read_before: dict[int, int] = {}
        self.prefilled: str | None = None  # what the teacher's prompt writes after the role
        token_map, tools = teacher.token_map(student), trajectory.request.problem.tools

        def read(positions: Sequence[int], skipped: int = 0) -> None:
            for place, position in enumerate(positions):
                self.read_before[position] = len(self.tokens)
                token = trajectory.tokens[position]
                token = token_map.to_teacher[token] if token_map else token
                # A token that the teacher lacks is left out, so it does not advance the position.
                if token != UNKNOWN and place >= skipped and position < len(trajectory.tokens) - 1:
                    self.tokens.append(token)

        for observation, reply in turns_of(trajectory):
            ids = [trajectory.tokens[p] for p in reply]
            prefilled, skipped = reply_start(ids, student, teacher)
            if not observation:
                self.prefilled = prefilled
            elif (text := _reframed_text(trajectory, observation, student, teacher)) is None:
                read(observation)
                skipped = 0
            else:
                action = action_before(trajectory, observation)
                self.tokens += teacher.chat.observation(text, tools, prefilled, action)
            read(reply, skipped)


def unscored_positions(
    trajectory: Trajectory, student: LanguageModel, teacher: LanguageModel
) -> list[int]:
    """Where the student wrote an opening tag that the teacher's template writes for itself."""
    if student.chat.format == teacher.chat.format:
        return []
    unscored: list[int] = []
    for observation, reply in turns_of(trajectory):
        if not observation or _reframed_text(trajectory, observation, student, teacher) is not None:
            _, skipped = reply_start([trajectory.tokens[p] for p in reply], student, teacher)
            unscored += reply[:skipped]
    return sorted({*unscored} & {*trajectory.trained_positions})


def prefilled_for(student: LanguageModel, teacher: LanguageModel) -> str | None:
    """What the teacher's prompt writes after the role, when the student's reply is not known."""
    ours = student.chat.format
    if ours.thinks and not ours.prefilled:
        return ""  # the student may open the block itself
    return reply_start([], student, teacher)[0]


def turns_of(trajectory: Trajectory) -> Iterator[tuple[list[int], list[int]]]:
    """The positions of each reply, after those of the observation that it follows, if any."""
    observation: list[int] = []
    positions = range(trajectory.prompt_length, len(trajectory.tokens))
    is_observed = [author is Author.ENVIRONMENT for author in trajectory.authors]
    for is_observation, run in groupby(positions, is_observed.__getitem__):
        if is_observation:
            observation = list(run)
        else:
            yield observation, list(run)


def reply_start(
    reply: Sequence[int], student: LanguageModel, teacher: LanguageModel
) -> tuple[str | None, int]:
    """What the teacher reads before this reply, and how many of its tokens that stands for."""
    ours, theirs = student.chat.format, teacher.chat.format
    if ours == theirs:
        return None, 0
    if ours.starts_open:
        return (theirs.open_start if _can_close(student, teacher) else theirs.closed_start), 0
    if opening := _opening_length(reply, student):
        return (theirs.open_start, opening) if theirs.prefilled else (None, 0)
    # If both templates leave it to the reply to write a block, the teacher may miss one.
    is_expected = ours.skip and not theirs.prefilled
    return (None if is_expected else theirs.closed_start), 0


def _opening_length(reply: Sequence[int], student: LanguageModel) -> int:
    """The tokens that open a thinking block, with the white space after them."""
    tokenizer, marker = student.chat.tokenizer, student.chat.format.opening.strip()
    counts = range(1, min(len(reply), _OPENING_TOKENS) + 1)
    if student.chat.format.prefilled:
        return 0
    starts = {count: tokenizer.decode(reply[:count]).strip() for count in counts}
    # Where the marker is ordinary text, its last token may hold the start of the thought.
    first = min((count for count in counts if starts[count].startswith(marker)), default=0)
    return max((count for count in counts if starts[count] == marker), default=first)


def _can_close(student: LanguageModel, teacher: LanguageModel) -> bool:
    """Whether the teacher has the tokens with which the student ends a thought."""
    if not teacher.shares_tokens_with(student):
        return True  # it reads its own marker in their place
    token_map = teacher.token_map(student)
    closing = student.chat.closing([])
    return token_map is None or all(token_map.to_teacher[token] != UNKNOWN for token in closing)


def _reframed_text(
    trajectory: Trajectory,
    observation: Sequence[int],
    student: LanguageModel,
    teacher: LanguageModel,
) -> str | None:
    """The observation's text, if the teacher's template must frame it again."""
    is_alike = student.chat.template.texts == teacher.chat.template.texts
    # Each model's processor gives an image its own number of placeholders.
    if is_alike and not has_images(trajectory.tokens[p] for p in observation):
        return None
    return observation_text(trajectory, observation, student)


def observation_text(
    trajectory: Trajectory, observation: Sequence[int], student: LanguageModel
) -> str | None:
    """What the environment said, if these positions are that text in the student's template."""
    place, tools = 2 * trajectory.turns[observation[0]] + 1, trajectory.request.problem.tools
    if place >= len(trajectory.dialogue):
        return None
    tokens, text = [trajectory.tokens[p] for p in observation], trajectory.dialogue[place]
    action = action_before(trajectory, observation)
    return text if student.chat.observation(text, tools, action=action) == tokens else None


def action_before(trajectory: Trajectory, observation: Sequence[int]) -> str:
    """The turn that these positions answer, whose calls say which result is whose."""
    return trajectory.dialogue[2 * trajectory.turns[observation[0]]]
