"""What a strategy is written with. It is a coroutine for one problem, which awaits the model."""

import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from reflectory.endpoints import Reply
from reflectory.engine.generation.episode_state import EpisodeState
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.asking import BARE, Ask, Writer
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.environments.turns import as_seen
from reflectory.tasks.graders.dispatch import grader_of
from reflectory.tasks.grading.agreement import by_answer
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.grading.judge import verdict_of
from reflectory.tasks.grading.words import normalised
from reflectory.tasks.model_calls import EPISODE, ModelCall
from reflectory.tasks.problems import Problem

_SENTENCE_END = re.compile(r"[.!?\n]")
_RESERVATION = re.compile(r"\d|\b(?:but|except|however|not)\b")
MOST_OTHER_WORDS = 3  # around a signal, as in "There are no faults"


@dataclass(frozen=True)
class Written:
    """What the model wrote in one of a strategy's calls."""

    text: str
    """The reply without any thinking, which is what a later call should be shown. An episode's is
    its transcript, without the last observation, which could tell how it was graded."""
    truncated: bool
    """Whether it was cut off or, if it is an episode, ran out of turns or room."""
    place: int
    """Its place among the calls for this problem."""
    observations: tuple[str, ...] = ()
    """In an episode, what the environment or the tools said, but for the last observation."""

    @property
    def is_whole(self) -> bool:
        """Whether it says something, and was not cut off."""
        return bool(self.text) and not self.truncated

    @property
    def verdict(self) -> bool | None:
        """Whether it ends on yes or on no, if it ends on either."""
        return verdict_of(Reply(self.text, self.truncated, 0))

    def signals(self, words: str) -> bool:
        """Whether it opens with just these words, or its last sentence is little more than them."""
        said = [" ".join(normalised(one)) for one in _SENTENCE_END.split(self.text)]
        wanted = " ".join(normalised(words))
        if not (said := [*filter(None, said)]):
            return False
        before, found, after = f" {said[-1]} ".partition(f" {wanted} ")
        others = f"{before} {after}"
        is_plain = len(others.split()) <= MOST_OTHER_WORDS and not _RESERVATION.search(others)
        return said[0] == wanted or bool(found and is_plain and not self.truncated)


@dataclass
class Round:
    """The calls that one problem waits for."""

    asks: Sequence[Ask]
    temperature: float | None

    def __await__(self) -> Generator["Round", list[Trajectory], list[Trajectory]]:
        return (yield self)


class Solver:
    """What a strategy has for one problem: its question and the model, but no reference or grade.

    Each call continues the problem's own conversation, with a wording in the question's place. The
    question and the call's `texts` fill the wording's placeholders.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._episodes = problem, list[Episode]()
        self._calls, self._made = list[ModelCall](), list[Trajectory]()

    @property
    def question(self) -> str:
        """The problem's last user turn."""
        return self._problem.question

    async def ask(self, role: str, wording: str = BARE, **texts: str) -> Written:
        """Call the model once. Nothing that it writes reaches an environment."""
        return (await self.ask_each(role, wording, [texts]))[0]

    async def ask_each(
        self, role: str, wording: str, texts: Sequence[Mapping[str, str]]
    ) -> list[Written]:
        """Call the model for each of `texts` at once, so that no call sees another's reply."""
        problem = self._problem
        problem = replace(problem, environment="", tools="") if problem.environment else problem
        return await self._call(role, [Ask(problem, wording, own) for own in texts])

    async def play(self, role: str, wording: str = BARE, **texts: str) -> Written:
        """Have the model attempt the problem, which in an environment takes a whole episode."""
        return (await self._call(role, [Ask(self._problem, wording, texts)]))[0]

    async def consult(self, writer: Writer, role: str, wording: str, **texts: str) -> Written:
        """Have another model attempt the problem."""
        return (await self._call(role, [Ask(self._problem, wording, texts, writer=writer)]))[0]

    async def sample(self, role: str, count: int, temperature: float) -> list[Written]:
        """Have it make so many plain attempts at once."""
        return await self._call(role, [Ask(self._problem)] * count, temperature)

    async def predict(self, role: str, wording: str, **texts: str) -> Written:
        """As `ask`, but always with the likeliest tokens."""
        problem = replace(self._problem, environment="", tools="")
        return (await self._call(role, [Ask(problem, wording, texts)], temperature=0))[0]

    async def imagine(self, role: str, dialogue: Sequence[str]) -> Written:
        """Have it draft the action that would follow these actions and observations."""
        return (await self._call(role, [Ask(self._problem, dialogue=tuple(dialogue))]))[0]

    def begin(self) -> "Episode":
        """Start an episode in which the strategy chooses each action."""
        if not self._problem.environment:
            raise ReflectoryError("This strategy is for episodes, and needs an `environment`.")
        self._episodes.append(Episode(self))
        return self._episodes[-1]

    def keep(self, reply: Written, after: Written | None = None) -> Written:
        """Make this the reply so far, as of the last call or of `after`. The first is the draft."""
        place = after.place if after else -1
        self._calls[place] = replace(self._calls[place], leader=reply.place)
        return reply

    def discard(self, written: Written) -> None:
        """Count a call that the strategy has to do without, such as an unreadable verdict."""
        self._calls[written.place] = replace(self._calls[written.place], unusable=True)

    def keep_if_whole(self, reply: Written) -> bool:
        """Keep it, unless it is empty or was cut off. Then it is discarded."""
        (self.keep if reply.is_whole else self.discard)(reply)
        return reply.is_whole

    def by_answer(self, replies: Sequence[Written]) -> list[list[Written]]:
        """Whole replies that give the same answer, in order. An episode's is in its last turn."""
        whole = [reply for reply in replies if reply.is_whole]
        turns = [self._made[one.place].dialogue[-2:-1] or [one.text] for one in whole]
        as_text = grader_of(self._problem).name in ("exact", "f1")
        groups = by_answer([own[0] for own in turns], self.question, as_text)
        return [[whole[place] for place in group] for group in groups]

    async def _call(
        self, role: str, asks: Sequence[Ask], temperature: float | None = None
    ) -> list[Written]:
        made = await Round(asks, temperature) if asks else []
        pairs = zip(asks, made, strict=True)
        return [self._record(role, t, a.wording != BARE, a.dialogue is not None) for a, t in pairs]

    def _record(
        self, role: str, made: Trajectory, is_aided: bool, is_turn: bool = False
    ) -> Written:
        self._made.append(made)
        made = replace(made, dialogue=()) if is_turn else made  # it only follows that dialogue
        text, truncated = transcript(made.dialogue) or made.text, made.ending is not Ending.STOPPED
        tokens = len(made.trained_positions) or made.hosted_tokens
        self._calls.append(ModelCall(role, text, truncated, tokens, is_aided, made.dialogue))
        said = _without_thinking(made.dialogue[:-1]) or visible_reply(made.text).strip()
        return Written(said, truncated, len(self._calls) - 1, made.dialogue[1:-1:2])


@dataclass
class Episode:
    """An episode in which a strategy drafts each action before it is carried out."""

    _solver: Solver
    _state: EpisodeState = field(init=False)
    _taken: int = 0  # with the actions that were undone
    _tokens: list[int] = field(default_factory=list)  # of each action that stands
    _last: str = ""
    is_over: bool = False
    """Whether the episode has ended, for any reason."""

    def __post_init__(self) -> None:
        self._start_from(Trajectory(Request(self._solver._problem)))

    @property
    def turns(self) -> int:
        """The number of actions that were carried out, and not undone."""
        return len(self._state.dialogue) // 2

    @property
    def dialogue(self) -> tuple[str, ...]:
        """Its actions and observations in turn, but for an episode's very last observation."""
        return tuple(self._state.dialogue[: -1 if self.is_over else None])

    @property
    def transcript(self) -> str:
        """Its actions and observations. An episode's very last observation is never shown."""
        return _without_thinking(self.dialogue)

    @property
    def was_invalid(self) -> bool:
        """Whether the environment refused the last action."""
        return self.turns - 1 in self._state.invalid_turns

    @property
    def has_failed(self) -> bool:
        """Whether it ended in a way that shows failure without a grade: unfinished, or refused."""
        unfinished = self._state.ending not in (Ending.STOPPED, Ending.ENVIRONMENT_FAILED)
        return self.is_over and (unfinished or self.was_invalid)

    async def propose(self, role: str, wording: str = BARE, **texts: str) -> Written:
        """Have the model draft the next action. The wording takes the first message's place."""
        ask = Ask(self._solver._problem, wording, texts, tuple(self._state.dialogue))
        return (await self._solver._call(role, [ask]))[0]

    def act(self, action: Written) -> None:
        """Carry out an action that was proposed. One that was cut off ends the episode."""
        made = self._solver._made[action.place]
        self._last, self._taken = made.text, self._taken + 1
        self._tokens.append(self._solver._calls[action.place].tokens)
        if made.ending is Ending.CONTEXT_FULL and self.turns:
            self._state.ending = made.ending
        self.is_over = action.truncated or self._state.act(made.text) is None

    def go_back(self, turns: int) -> None:
        """Undo all but the first so many actions. They still count towards `max_turns`."""
        if self.is_over:
            raise ReflectoryError("A strategy cannot go back in an episode that is over.")
        self._state.session.close()
        every = (*self._state.start.invalid_turns, *self._state.invalid_turns)
        invalid = tuple(turn for turn in every if turn < turns)
        dialogue, self._tokens = tuple(self._state.dialogue[: 2 * turns]), self._tokens[:turns]
        self._start_from(replace(self._state.start, dialogue=dialogue, invalid_turns=invalid))

    def end(self) -> Written:
        """The whole episode once it is over, which the solver can `keep`."""
        self._state.session.close()
        last = Trajectory(
            self._state.start.request, text=self._last, hosted_tokens=sum(self._tokens)
        )
        return self._solver._record(EPISODE, self._state.end(last), is_aided=True)

    def _start_from(self, start: Trajectory) -> None:
        left = environment_of(start.request.problem.environment).max_turns - self._taken
        self._state = EpisodeState(start, turn_tokens=0, extra_turns=left)


def _without_thinking(dialogue: Sequence[str]) -> str:
    return transcript(as_seen(dialogue))
