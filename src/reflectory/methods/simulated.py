"""GRPO inside a world model, which the arm first learns from its start and then sets aside."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from reflectory.engine.generation.episode_state import EpisodeState
from reflectory.engine.generation.simulation import simulate
from reflectory.engine.spending import spend_steps
from reflectory.engine.trajectory import Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.methods.base import Hook
from reflectory.methods.baselines.grpo import Grpo
from reflectory.methods.baselines.sft import imitating
from reflectory.methods.world_model import Case, WorldModel, WorldWording
from reflectory.mining.transitions import read_transitions
from reflectory.mining.writers import in_one_process
from reflectory.settings import Names
from reflectory.tasks.environments.calls import read_calls
from reflectory.tasks.environments.interface import StepResult
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.problems import Problem
from reflectory.tasks.worker import GradingFault
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Phase, Setup, WeightSlots
from reflectory.training.settings import Training

WORLD, BASE = "world_model", "base"
ROOM_FOR = 0.95  # of the outcomes. An episode with a longer one is lost.
UNREAD = "its world model's prediction was unreadable, or longer than `world_training` allows"


class LearnsWorld(WorldWording, Grpo):
    offers: ClassVar[frozenset[Hook]] = frozenset()

    transitions: Annotated[str, Names("transitions")]
    """The entry of `mined`, of kind `transitions`, from which the world model is learnt."""
    world_training: Training = Training(epochs=2, learning_rate=1e-5)
    """The training settings of the world model. Its `max_new_tokens` limits a prediction."""

    @model_validator(mode="after")
    def _knows_no_invalid_actions(self) -> Self:
        self.refuse_unused(f"in {self.name}", "invalid_penalty", "relative_to")
        return self

    def cases(self, setup: Setup) -> list[Case]:
        if not all(problem.environment for problem in setup.problems):
            raise ReflectoryError(f"{self.name} is for episodes: give its arm `domains` of those.")
        return read_transitions(setup.resources.folder(self.transitions))

    def learnable(self, setup: Setup) -> list[Case]:
        cases = self.cases(setup)
        return [(p, one) for p, one in cases if not (one.is_held_out or p.id in setup.left_out)]

    def lessons(self, setup: Setup) -> list[Problem]:
        return [*map(self.lesson, self.learnable(setup))]

    def world_phase(self) -> Phase:
        def learning(setup: Setup) -> Objective:
            most, chat = self.world_training.max_new_tokens, setup.policy.chat
            said = (self.lesson(case).solution or "" for case in self.learnable(setup))
            lengths = sorted(len(chat.reply(text)) for text in said)
            if lengths and (usual := lengths[int(ROOM_FOR * len(lengths))]) > most:
                raise ReflectoryError(
                    f"The world model of {self.name} has to write up to {usual:,} tokens and more. "
                    f"Raise `max_new_tokens` in its `world_training`, which is {most:,}."
                )
            return imitating(self.lessons(setup), setup)

        return Phase("sft", learning, self.world_training)


class InASimulator(LearnsWorld):
    can_be_probed: ClassVar[bool] = False

    def world_phases(self) -> list[Phase]:
        return [self.world_phase()]

    def phases(self, training: Training) -> list[Phase]:
        first, *rest = (replace(p, slots=WeightSlots(kept_as=WORLD)) for p in self.world_phases())
        first = replace(first, slots=WeightSlots(start_kept_as=BASE, kept_as=WORLD))
        slots = WeightSlots(starts_from=BASE, reads=(WORLD,))
        return [first, *rest, Phase(self.name, self.objective, training, slots)]

    def world(self, setup: Setup) -> WorldModel:
        return WorldModel(setup.saved_weights[WORLD], self, self.world_training.sampling)

    def objective(self, setup: Setup) -> Objective:
        play = partial(self.play, self.world(setup), self.cases(setup))
        return replace(super().objective(setup), generate=play)

    def play(
        self, world: WorldModel, cases: list[Case], step: Step, requests: list[Request], seed: int
    ) -> list[Trajectory]:
        if not step.number:
            world.log_checks(step, cases)
        respond = partial(self.respond, world)
        return simulate(step.generator, requests, step.training.sampling, seed, respond)

    def is_real(self, tools: set[str]) -> bool:
        """Whether a turn that calls these tools goes to the real environment."""
        return False

    def respond(
        self, world: WorldModel, turns: Sequence[tuple[EpisodeState, str]]
    ) -> list[StepResult | GradingFault]:
        found: dict[int, StepResult | GradingFault] = {}
        real = [
            row
            for row, (state, action) in enumerate(turns)
            if (tools := state.problem.tools)
            and self.is_real({call.name for call in read_calls(visible_reply(action), tools)})
        ]
        if real:
            found |= zip(
                real, in_one_process(lambda: [_really(*turns[n]) for n in real]), strict=True
            )
        rest = [row for row in range(len(turns)) if row not in found]
        asked = [(turns[row][0].problem, turns[row][0].dialogue, turns[row][1]) for row in rest]
        for row, one in zip(rest, world.predict(asked), strict=True):
            found[row] = one or GradingFault(UNREAD)
        spend_steps(real=len(real), simulated=len(rest))
        return [found[row] for row in range(len(turns))]


def _really(state: EpisodeState, action: str) -> StepResult | GradingFault:
    try:
        return state.session.step(action)
    except GradingFault as fault:
        return fault
