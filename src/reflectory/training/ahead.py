"""Rollouts that run one step ahead: a server writes the next step's while this one updates.

So a step learns from replies of the policy as it was a step earlier, which `importance` corrects
for. A step ends only once the next one's replies are in, and a checkpoint holds them.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from multiprocessing.pool import ThreadPool
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from reflectory.engine import distributed
from reflectory.engine.generation.episodes import encode_prompts, propose, run_episodes
from reflectory.engine.generation.generator import Completion, Sampling, TurnHandler
from reflectory.engine.model_input import ModelInput
from reflectory.engine.spending import decoding_flops, spend
from reflectory.engine.trajectory import Trajectory
from reflectory.engine.vllm.generation import ServedGenerator
from reflectory.errors import ReflectoryError
from reflectory.training.batch import Step
from reflectory.training.importance import log_gaps, recomputed
from reflectory.training.objective import Objective
from reflectory.training.rollouts import Rollouts, demonstrations, on_policy
from reflectory.training.settings import is_last_step

NEEDS_A_SERVER = (
    "`rollouts_ahead` needs a server that generates while the trainer updates. Set "
    "`backend: {name: vllm, gpus: N}`, or name one in `backend.urls`."
)
NOT_PLAIN = "does not sample one plain group for each prompt, so it cannot use `rollouts_ahead`."
TRIAL_REPLIES, TRIAL_TOKENS = 4, 16


@dataclass(frozen=True)
class Waiting:
    """The next step's replies, and what its guides logged when they chose the prompts."""

    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")

    trajectories: list[Trajectory]
    logged: dict[str, list[float]]

    def stored(self) -> dict[str, Any]:
        return {"json": TypeAdapter(Waiting).dump_json(self).decode()}

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "Waiting":
        return TypeAdapter(Waiting).validate_json(stored["json"])


@dataclass
class Ahead:
    """For the steps of one phase."""

    objective: Objective
    generator: ServedGenerator
    waiting: Waiting | None = None

    @classmethod
    def of(cls, objective: Objective, method: str, generator: object) -> "Ahead | None":
        """None for a phase that samples nothing."""
        if objective.source is demonstrations:
            return None
        if not isinstance(generator, ServedGenerator) or generator.server.sleeps:
            raise ReflectoryError(NEEDS_A_SERVER)
        if objective.source or objective.plan or objective.generate:
            raise ReflectoryError(f"{method} {NOT_PLAIN}")
        return cls(objective, generator)

    @contextmanager
    def during(self, step: Step) -> Iterator[Objective]:
        """Gives the objective with this step's replies, while the next step's are being written."""
        rollouts = self.objective.rollouts_at(step)
        ready = self._taken(step, rollouts) if self.waiting else on_policy(step, rollouts)
        objective = replace(self.objective, source=lambda step, rollouts: ready)
        if is_last_step(step.training, step.number):
            yield objective
            return
        following = replace(step.aside(step.memory), number=step.number + 1)
        requests = self.objective.rollouts_at(following).choose_prompts()
        sampling = step.training.sampling
        starts = encode_prompts(self.generator, requests, sampling.max_new_tokens)
        self._send_weights(step, starts)
        own = distributed.rank_range(len(starts))
        play = partial(self._play, starts, own, sampling, following.seed("rollouts", 0))
        with ThreadPool(1) as pool:
            writing = pool.apply_async(play)
            yield objective
            with step.timing("seconds_waiting"):
                made = chain(*distributed.run_on_every_rank(writing.get))
        trajectories = [replace(t, policy_version=step.number) for t in made]
        sampled = sum(len(t.trained_positions) for t in trajectories)
        prompts, lengths = [s.model_input for s in starts], [len(t.reply) for t in trajectories]
        spend("sampled", sampled, decoding_flops(self.generator.size, prompts, lengths, sampled))
        self.waiting = Waiting(trajectories, dict(following.logged))

    def _taken(self, step: Step, rollouts: Rollouts) -> list[Trajectory]:
        assert self.waiting
        waiting, self.waiting, training = self.waiting, None, step.training
        for name, values in waiting.logged.items():
            step.log(name, *values)
        sequences = [(t.model_input, t.sampler_logprobs) for t in waiting.trajectories]
        results = recomputed(
            step.policy, sequences, training.temperature, training.micro_batch_tokens
        )
        log_gaps(step.log, training, results)
        pairs = zip(waiting.trajectories, results, strict=True)
        return rollouts.reward(
            [
                replace(t, sampler_logprobs=(*old,), sampler_gaps=(*gaps,))
                for t, (old, gaps) in pairs
            ]
        )

    def _send_weights(self, step: Step, starts: Sequence[Trajectory]) -> None:
        """By asking for a few tokens, which also checks the server against the trainer.

        The replies that follow cannot do that, since the trainer will have moved on.
        """
        trial = step.aside({}, max_new_tokens=min(TRIAL_TOKENS, step.training.max_new_tokens))
        propose(trial.generator, starts[:TRIAL_REPLIES], trial.training.sampling, 0)

    def _play(
        self, starts: Sequence[Trajectory], own: range, sampling: Sampling, seed: int
    ) -> list[Trajectory]:
        with distributed.alone():
            generator = _InBackground(self._twin, own.start)
            return run_episodes(generator, starts[own.start : own.stop], sampling, seed)  # type: ignore[arg-type]

    @cached_property
    def _twin(self) -> ServedGenerator:
        """A tokenizer keeps each call's options, so two threads cannot share one."""
        return replace(self.generator, chat=copy.deepcopy(self.generator.chat))


class _InBackground:
    """Writes one process's replies, with the weights that the server has already."""

    def __init__(self, served: ServedGenerator, first_row: int) -> None:
        self.served, self.first_row = served, first_row
        self.chat, self.max_length = served.chat, served.max_length

    def generate(
        self,
        prompts: Sequence[ModelInput],
        sampling: Sampling,
        seed: int,
        turn_handler: TurnHandler | None,
        **_: None,
    ) -> list[Completion]:
        rows = dict(enumerate(prompts))
        return self.served.complete(rows, sampling, seed, None, turn_handler, self.first_row)
