"""A language model as a stand-in for an environment: what it is asked, and how it is checked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from reflectory.engine.generation.episodes import fits
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import View
from reflectory.engine.spending import uncounted
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.methods.asking import Ask, LocalWriter
from reflectory.mining.transitions import Transition
from reflectory.settings import Settings
from reflectory.tasks.bm25 import Index
from reflectory.tasks.environments.interface import StepResult, transcript
from reflectory.tasks.environments.turns import as_seen
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.prompts import with_placeholders
from reflectory.training.batch import Step, logprobs_under

Case = tuple[Problem, Transition]
MOST_CHECKED = 256  # held-out transitions
AFTER_REASON = "SO THE RESULT IS:"  # not a thinking block, which some templates would drop
RIVALS = 3  # other outcomes that the true one is ranked among


class WorldWording(Settings):
    world_prompt: Annotated[str, with_placeholders("history", "action")] = (
        "{examples}The task:\n{question}\n\nSo far:\n{history}\n\nThe next action:\n{action}\n\n"
        "Reply as the environment does. Add SCORE and any reward, and END if the episode is over."
    )
    """The prompt of the world model. It must contain `{history}` and `{action}`, and may contain
    `{question}` and, for `dream_gym`, `{examples}`."""
    end_mark: str = Field(default="END", pattern=r"\S")
    """The world model's last word where an episode ends."""
    score_mark: str = Field(default="SCORE", pattern=r"\S")
    """The word that it writes before a reward."""

    def asked(
        self, problem: Problem, history: Sequence[str], action: str, examples: str = ""
    ) -> Ask:
        said = {"history": transcript(as_seen(history)), "action": visible_reply(action).strip()}
        alone = replace(problem, environment="", tools="", dialogue=(), answer=None, weight=None)
        return Ask(alone, self.world_prompt, said | {"examples": examples})

    def told(self, one: Transition) -> str:
        """What the world model should say."""
        has_score = one.reward is not None and (one.is_done or one.reward > 0)
        score = f"{self.score_mark} {one.reward:.3g}" if has_score else ""
        return "\n".join(
            filter(None, [one.observation.strip(), score, self.end_mark * one.is_done])
        )

    def read(self, reply: str) -> StepResult | None:
        """None if it gives a score that cannot be one."""
        said = visible_reply(reply).rpartition(AFTER_REASON)[2].strip()
        if end := re.search(rf"(?<!\S){re.escape(self.end_mark)}\Z", said):
            said = said[: end.start()].strip()
        score = re.search(rf"(?<!\S){re.escape(self.score_mark)}\s+([-+.\d]\S*)\Z", said)
        try:
            reward = float(score[1]) if score else None
            return StepResult(said[: score.start() if score else None].strip(), bool(end), reward)
        except ValueError:
            return None

    def lesson(self, case: Case, examples: str = "") -> Problem:
        problem, one = case
        reason = f"{one.reason}\n{AFTER_REASON}\n" if one.reason else ""
        asked = self.asked(problem, one.history, one.action, examples).shown()
        return replace(asked, solution=reason + self.told(one) or " ")


@dataclass(frozen=True)
class WorldModel:
    """It decodes greedily, so that the same actions have the same outcomes."""

    model: LanguageModel
    wording: WorldWording
    sampling: Sampling
    examples_for: Callable[[Problem, Sequence[str], str], str] = lambda *_: ""

    def asked(self, problem: Problem, history: Sequence[str], action: str) -> Ask:
        examples = self.examples_for(problem, history, action)
        return self.wording.asked(problem, history, action, examples)

    def predict(
        self, turns: Sequence[tuple[Problem, Sequence[str], str]]
    ) -> list[StepResult | None]:
        """None where a prediction was cut off or cannot be read."""
        greedy = self.sampling.model_copy(update={"temperature": 0})
        made = LocalWriter(LocalGenerator(self.model))(
            [self.asked(*one) for one in turns], greedy, 0, None
        )
        return [self.wording.read(t.text) if t.ending is Ending.STOPPED else None for t in made]

    def log_checks(self, step: Step, cases: Sequence[Case]) -> None:
        """On transitions that it was not trained on. They are no part of the method's cost."""
        step.log("steps/mined", 0 if step.number else len(cases))
        aside = [case for case in cases if case[1].is_held_out]
        aside = aside[:: -(-len(aside) // MOST_CHECKED)]
        with uncounted():
            found = self.predict([(problem, one.history, one.action) for problem, one in aside])
            step.log("simulator/ranks_truth_first", *self._ranks_first(step, aside))
        step.log(
            "simulator/wrong", *(not agrees(a, b) for a, (_, b) in zip(found, aside, strict=True))
        )

    def _ranks_first(self, step: Step, cases: Sequence[Case]) -> list[bool]:
        """Whether it finds the true outcome likelier than those of a few other transitions."""
        outcomes, ranked = sorted({self.wording.told(one) for _, one in cases}), []
        for place, (problem, one) in enumerate(cases):
            truth = self.wording.told(one)
            drawn = step.random("rivals", place).permutation(len(outcomes))[: RIVALS + 1]
            rivals = [outcomes[n] for n in drawn if outcomes[n] != truth][:RIVALS]
            start = Trajectory(Request(self.asked(problem, one.history, one.action).shown()))
            own = [
                start.extended(self.model.chat.reply(t), Author.DEMONSTRATION)
                for t in (truth, *rivals)
            ]
            if rivals and all(fits(self.model, t.request, len(t.tokens)) for t in own):
                ranked.append(own)
        if not (every := [t for own in ranked for t in own]):
            return []
        logprobs = logprobs_under(View(self.model), step, every).split(
            [len(t.tokens) for t in every]
        )
        sums = iter([float(one.sum()) for one in logprobs])
        scores = ([next(sums) for _ in own] for own in ranked)
        return [truth > max(rivals) for truth, *rivals in scores]


def agrees(predicted: StepResult | None, truth: Transition) -> bool:
    """In its words, its end and its score, whatever the spacing."""
    if not predicted or predicted.done != truth.is_done:
        return False
    is_near = abs((predicted.reward or 0) - (truth.reward or 0)) < 0.005
    return is_near and predicted.observation.split() == truth.observation.split()


class Similar:
    """For a turn, the real transitions of other problems that are most like it, as a text."""

    def __init__(self, wording: WorldWording, cases: Sequence[Case], count: int) -> None:
        owners: dict[str, set[str]] = {}
        for problem, one in cases if count else ():
            owners.setdefault(transcript([one.action, wording.told(one)]), set()).add(problem.id)
        self.texts, self.owners, self.count = [*owners], [*owners.values()], count
        self.index = Index(self.texts)

    def __call__(self, problem: Problem, history: Sequence[str], action: str) -> str:
        found = self.index.best(visible_reply(action), 16 * self.count)
        others = [self.texts[n] for n in found if self.owners[n] != {problem.id}]
        return "".join(f"{text}\n\n" for text in others[: self.count])
