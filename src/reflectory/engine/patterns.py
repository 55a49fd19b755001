"""Replies that follow a pattern of thought, one action for each step."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count

from reflectory.engine.chat import Chat
from reflectory.engine.episodes import asked_again, graded_once, openings
from reflectory.engine.interventions import Intervention
from reflectory.engine.model import LanguageModel
from reflectory.engine.prefix_tree import Tokens
from reflectory.engine.sampler import Sampling
from reflectory.engine.thoughts import go_on, just_wrote
from reflectory.engine.trajectory import POLICY, Ending, Request, Trajectory
from reflectory.seeding import derive_seed
from reflectory.tasks.wording import in_context

Pattern = tuple[str, ...]


@dataclass
class _AfterOneStep(Intervention):
    chat: Chat
    step_ends: Sequence[str]
    indices: Collection[int]

    def pauses(self, index: int, reply: Tokens) -> bool:
        return index in self.indices and just_wrote(self.chat, reply, self.step_ends)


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
        written = openings(model, [request for request, _ in asked], limit)
        live = list(range(len(asked)))
        for place in count():
            starts = [self._shown(model, written[n], asked[n][1][place:], limit) for n in live]
            with_more = {row for row, n in enumerate(live) if asked[n][1][place + 1 :]}
            pause = _AfterOneStep(model.chat, self.step_ends, with_more)
            own_seed = derive_seed(seed, place) if place else seed
            made = go_on(model, starts, sampling, own_seed, intervention=pause)
            for n, longer in zip(live, made, strict=True):
                written[n] = _within(limit, longer, model.chat)
            if not (live := [n for n in live if written[n].ending is Ending.PAUSED]):
                break
        return graded_once([asked_again(model, trajectory) for trajectory in written])

    def _shown(
        self, model: LanguageModel, so_far: Trajectory, actions: Pattern, room: int
    ) -> Trajectory:
        if not actions:
            return so_far
        question = so_far.request.problem.question
        context = in_context(self.wording, "action", actions[0], question=question)
        return asked_again(model, so_far, {POLICY: context}, room)


def _within(limit: int, written: Trajectory, chat: Chat) -> Trajectory:
    if len(written.reply) + (written.ending is not Ending.STOPPED) <= limit:
        return written
    cut = written.paused_after(limit)
    return replace(cut, ending=Ending.CUT_OFF, text=chat.text_of_reply(cut.reply))
