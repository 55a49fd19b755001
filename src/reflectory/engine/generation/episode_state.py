"""The rules of an episode, which are the same for a local model and for a hosted one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from reflectory.engine.trajectory import Ending, Trajectory
from reflectory.progress import note
from reflectory.tasks.environments.interface import StepResult
from reflectory.tasks.environments.sessions import Session
from reflectory.tasks.graders.base import Fault
from reflectory.tasks.grading.faults import GRADING_FAULTS, WATCHES
from reflectory.tasks.worker import GradingFault, GradingTimeout


@dataclass
class EpisodeState:
    """One episode's environment, and what has happened in it so far."""

    start: Trajectory
    turn_tokens: int  # the most in one turn
    max_length: float = math.inf  # of the model's context
    extra_turns: float = math.inf  # the most that it may take after its start
    dialogue: list[str] = field(default_factory=list)
    invalid_turns: list[int] = field(default_factory=list)
    ending: Ending = Ending.TRUNCATED  # unless the environment ends it first
    reward: float | None = None
    fault: Fault | None = None
    cause: str | None = None  # of the fault, in words

    def __post_init__(self) -> None:
        self.problem, self.dialogue = self.start.request.problem, list(self.start.dialogue)
        self.session = Session(self.problem, self.dialogue[::2])
        limits = self.session.environment
        self.turn_limit = min(len(self.dialogue) // 2 + self.extra_turns, limits.max_turns)
        allowed = limits.token_limit(self.turn_tokens)
        longest = min(self.start.prompt_length + allowed, self.max_length)
        self.tokens_left = max(int(longest) - len(self.start.tokens), 1)
        # A later turn is begun only if there is room for a whole one.
        self.first_turn_tokens = min(self.turn_tokens, self.tokens_left)

    def act(self, action: str, given: StepResult | GradingFault | None = None) -> str | None:
        """Carry a turn out, and give its observation unless the episode is over.

        An outcome that is `given` takes the place of the environment's.
        """
        turn = len(self.dialogue) // 2
        self.dialogue += [action, ""]
        try:
            if isinstance(given, GradingFault):
                raise given
            outcome = given or self.session.step(action)
        except GradingFault as fault:
            self._fail("timeout" if isinstance(fault, GradingTimeout) else "error", str(fault))
            return None
        self.dialogue[-1] = outcome.observation
        self.invalid_turns += [turn] * bool(outcome.invalid)
        self.reward = self.reward if outcome.reward is None else outcome.reward
        if outcome.done or turn + 1 >= self.turn_limit:
            self.ending = Ending.STOPPED if outcome.done else Ending.OUT_OF_TURNS
            return None
        return outcome.observation

    def has_room_after(self, tokens: int) -> bool:
        """Count the tokens of a turn and its observation. Without room, the episode is over."""
        self.tokens_left -= tokens
        if self.tokens_left < self.turn_tokens:
            self.ending = Ending.CONTEXT_FULL
        return self.ending is not Ending.CONTEXT_FULL

    def end(self, written: Trajectory) -> Trajectory:
        """`written` has the text of the last turn."""
        is_cut_off = self.ending is Ending.TRUNCATED
        return replace(
            written,
            dialogue=(*self.dialogue, *[written.text, ""] * is_cut_off),
            invalid_turns=(*self.start.invalid_turns, *self.invalid_turns),
            ending=self.ending,
            reward=0.0 if is_cut_off else self.reward,
            environment_reward=self.reward,
            grading_fault=self.fault,
        )

    def _fail(self, fault: Fault, cause: str) -> None:
        if not GRADING_FAULTS[f"{fault}s"]:
            note(f"An environment failed, and its episode is left out: {cause}.")
        GRADING_FAULTS[f"{fault}s"] += 1
        self.ending, self.reward = Ending.ENVIRONMENT_FAILED, 0.0
        self.fault, self.cause = fault, cause


def record_faults(episodes: Sequence[EpisodeState]) -> None:
    """Count each environment's faults. An episode that was cut off says nothing about them."""
    by_environment = defaultdict(list)
    for episode in episodes:
        if episode.ending is not Ending.TRUNCATED:
            by_environment[episode.problem.environment].append(episode)
    for stored, played in by_environment.items():
        subject = f"The environment {played[0].session.environment.title}"
        ids = [episode.problem.id for episode in played]
        WATCHES[stored].record([episode.cause for episode in played], subject, ids)
