from dataclasses import replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from reflectory.engine.relay import Relay
from reflectory.engine.trajectory import Author, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.hooks import Hook
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup


class RelayOpd(Attachment):
    """The teacher takes the pen where it would think again and the student would not."""

    paper: ClassVar[str] = "arXiv:2607.26057"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD | {"rollouts": 1}
    needs: ClassVar[tuple[Hook, ...]] = (Hook.TEACHER, Hook.UNFINISHED)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.GRADES,)
    plays_episodes: ClassVar[bool] = False

    name: str = "relay_opd"
    words: tuple[str, ...] = ("wait", "but", "hmm", "actually", "however")
    """Those that open a rethink, in any case, where that is one token."""
    trigger_top_k: PositiveInt = 5
    """The teacher takes over only if none of the student's top so many opens one."""
    stretches: PositiveInt = 2
    """The rollout ends when the teacher has had so many."""
    paragraphs: NonNegativeInt = 3
    """The most in a stretch."""
    stretch_tokens: NonNegativeInt = 256
    """The most in a stretch, after its first."""

    def attach(self, host: Objective, setup: Setup) -> Objective:
        rethinking = setup.policy.chat.single_tokens(self.words)
        if self.words and not rethinking:
            raise ReflectoryError("relay_opd: none of its `words` is a single token of this model.")
        limits = self.stretches, self.paragraphs, self.stretch_tokens
        relay = Relay(rethinking, self.trigger_top_k, *limits)

        def sample(step: Step, requests: list[Request], seed: int) -> list[Trajectory]:
            assert host.teacher_of
            teachers = [host.teacher_of(request.problem) for request in requests]
            made = relay.roll_out(step.policy, teachers, requests, step.training.sampling, seed)
            step.log("relayed", *(Author.DEMONSTRATION in t.authors for t in made))
            return made

        return replace(host, sampler=sample) if rethinking else host
