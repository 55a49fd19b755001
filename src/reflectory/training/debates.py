"""Several models answer from the same state, and then again with each other's answers in view."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reflectory.engine.episodes import asked_again, propose, scripted
from reflectory.engine.model import LanguageModel
from reflectory.engine.sampler import Sampling
from reflectory.engine.trajectory import POLICY, Author, Request, Trajectory
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.wording import in_context
from reflectory.training.batch import Step

_CONFIDENCE = re.compile(r"confidence[^\w\n-]{0,6}(\d{1,3}(?:\.\d+)?)(?!\d)", re.IGNORECASE)

State = tuple[Problem, tuple[str, ...]]  # with the dialogue so far


def confidences(replies: Sequence[str]) -> list[float]:
    """The last that each reply states, from 0 to 100. None at all, unless every reply has one."""
    stated = [float(found[-1]) for reply in replies if (found := _CONFIDENCE.findall(reply))]
    return stated if len(stated) == len(replies) and max(stated, default=0) <= 100 else []


def turn_by_turn(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Each turn of an episode by itself, with the episode's reward. A single answer stays whole."""
    return [
        replace(whole.only_turn(turn), reward=whole.reward) if whole.dialogue else whole
        for whole in trajectories
        for turn in whole.trained_turns
    ]


@dataclass(frozen=True)
class Debate:
    speakers: Sequence[LanguageModel]
    rounds: int
    wording: str
    sampling: Sampling

    def before(self, step: Step, turns: Sequence[Trajectory]) -> list[list[str]]:
        """All that was said about the state before each turn, which is debated only once."""
        states = [(turn.request.problem, turn.dialogue) for turn in turns]
        said: dict[State, list[str]] = {state: [] for state in states}
        for number in range(self.rounds):
            heard = {state: "\n".join(replies) for state, replies in said.items()}
            for seat, speaker in enumerate(self.speakers):
                starts = [self._start(speaker, *pair) for pair in heard.items()]
                made = propose(speaker, starts, self.sampling, step.seed("debate", number, seat))
                for replies, reply in zip(said.values(), made, strict=True):
                    replies.append(visible_reply(reply.text).strip())
        return [said[state] for state in states]

    def _start(self, speaker: LanguageModel, state: State, heard: str) -> Trajectory:
        problem, history = state
        context = in_context(self.wording, "debate", heard, question=problem.question)
        body = scripted(Trajectory(Request(problem)), speaker.chat, history, Author.HISTORY)
        contexts = {POLICY: context} if heard else {}
        return asked_again(speaker, body, contexts, self.sampling.max_new_tokens)
