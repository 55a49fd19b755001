"""Replies that follow a pattern of thought, one action for each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from reflectory.engine.generation.episodes import encode_prompts, with_prompt
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.thoughts import continue_generation, shown
from reflectory.engine.model import LanguageModel
from reflectory.engine.rewards import assign_rewards
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.seeding import derive_seed
from reflectory.tasks.prompts import in_context

Pattern = tuple[str, ...]


@dataclass(frozen=True)
class Follower:
    """An action is shown in the prompt while its step is written. The last stays to the end."""

    wording: str
    step_ends: Sequence[str]

    def roll_out(
        self,
        model: LanguageModel,
        asked: Sequence[tuple[Request, Pattern]],
        sampling: Sampling,
        seed: int,
    ) -> list[Trajectory]:
        """Graded, and after the bare question, so that no action is left in them."""
        limit = sampling.max_new_tokens
        written = encode_prompts(model, [request for request, _ in asked], limit)
        live = list(range(len(asked)))
        for place in count():
            starts = [self._shown(model, written[n], asked[n][1][place:], limit) for n in live]
            ends = {row: self.step_ends for row, n in enumerate(live) if asked[n][1][place + 1 :]}
            made = continue_generation(
                model, starts, sampling, derive_seed(seed, place) if place else seed, None, ends
            )
            for n, longer in zip(live, made, strict=True):
                written[n] = longer
            if not (live := [n for n in live if written[n].ending is Ending.PAUSED]):
                break
        return assign_rewards([with_prompt(model, trajectory) for trajectory in written])

    def _shown(
        self, model: LanguageModel, so_far: Trajectory, actions: Pattern, limit: int
    ) -> Trajectory:
        if not actions:
            return so_far
        question = so_far.request.problem.question
        context = in_context(self.wording, "action", actions[0], question=question)
        return shown(model, so_far, context, limit)
