"""The tokens, FLOP and memory that a recipe needs, from its settings and its models' shapes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.judges.checking import parameter_count
from reflectory.engine.loading.precision import DTYPES
from reflectory.engine.loading.pretrained import usual_precision
from reflectory.engine.loading.sources import ModelSource
from reflectory.engine.vllm.servers import OWN_MEMORY_SHARE
from reflectory.methods.arms import TYPICAL_PROBLEMS, Arm, PhaseSettings, Student, TrainedTeacher
from reflectory.methods.attachment import Attachment
from reflectory.methods.base import Method
from reflectory.methods.strategy import Strategy
from reflectory.tasks.data.sources import Source
from reflectory.tasks.graders.judging import models_of
from reflectory.training.schedule import plan_phases
from reflectory.training.settings import Training
from reflectory.workspace.config.gpus import GPUS
from reflectory.workspace.config.recipe import Recipe

TRAINED_BYTES = 16  # in float32: a weight, its gradient and Adam's two moments
# The libraries, and the chunks of the vocabulary on a GPU or the tape on a CPU.
OVERHEAD_BYTES = 2_500_000_000
LONGEST_PROMPT = 1024  # the problems are not read, so a prompt is taken to be as long as a reply
PROMPT_TOKENS = 200  # for work, which unlike memory is better guessed right than too high


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    width: int
    feed_forward: int
    vocabulary: int
    cached: int  # numbers in one token's keys and values, over all layers

    @classmethod
    def of(cls, model: ModelSource) -> "Shape":
        config: Any = model.architecture().get_text_config()

        def size(name: str, otherwise: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) else otherwise

        width, layers = size("hidden_size", 0), size("num_hidden_layers", 1)
        heads = size("num_attention_heads", 1)
        keys = size("num_key_value_heads", heads) * size("head_dim", width // heads)
        feed_forward = size("intermediate_size", 4 * width)
        vocabulary, cached = size("vocab_size", 0), 2 * layers * keys
        return cls(model.parameter_count(), layers, width, feed_forward, vocabulary, cached)


class Demands:
    def __init__(self, recipe: Recipe) -> None:
        self.precision = recipe.precision or ("bf16" if recipe.gpu else usual_precision())
        self.recipe, self.number_bytes = recipe, DTYPES[self.precision].itemsize
        self.backend, self.gpu = recipe.resolved_backend(), GPUS[recipe.gpu] if recipe.gpu else None
        self.shape = cache(lambda name: Shape.of(recipe.models[recipe.origin(name)]))
        self._parameters = cache(parameter_count)

    def sampled_tokens(self, arm: Arm) -> int:
        """In one run, if every rollout reaches its limit."""
        total = 0
        for training, rollouts in self.phases(arm):
            a_step = training.prompts_per_step * rollouts * self.reply(training.sampling, "train")
            total += min(training.steps * a_step, (training.token_budget or 2**63) + a_step)
        return total

    def flops(self, arm: Arm) -> float:
        """In one run, if every rollout reaches its limit and is trained on."""
        return sum(self._flops(arm, part) for part in arm.schedule)

    def phases(self, arm: Arm) -> Iterator[tuple[Training, int]]:
        """Each one's training, with the steps that it is likely to take, and its rollouts."""
        for part in arm.schedule:
            for training, rollouts in _phases_of(part):
                steps = training.most_steps(TYPICAL_PROBLEMS)
                if budget := training.flop_budget:
                    affordable = math.ceil(budget / self._step_flops(arm, training, rollouts))
                    steps = min(affordable, steps or affordable)
                yield training.model_copy(update={"steps": steps}), rollouts

    def _flops(self, arm: Arm, part: PhaseSettings) -> float:
        total = 0.0
        for training, rollouts in _phases_of(part):
            steps = training.most_steps(TYPICAL_PROBLEMS) or math.inf
            whole = steps * self._step_flops(arm, training, rollouts)
            total += min(whole, training.flop_budget or whole)
        return min(total, part.training.flop_budget or total)

    def _step_flops(self, arm: Arm, training: Training, rollouts: int) -> int:
        replies = max(rollouts, 1) * self.reply(training.sampling, "train")
        policy = self.shape(arm.start).parameters
        a_token = (4 if arm.adapter else 6) * policy
        if rollouts:
            a_token += 2 * (policy + sum(self.shape(n).parameters for n in self.frozen_models(arm)))
        return training.prompts_per_step * (PROMPT_TOKENS + replies) * a_token

    def training_memory(self, arm: Arm) -> int:
        """Bytes in each process."""
        shape, compute = self.shape(arm.start), arm.compute
        team = compute.processes * compute.machines
        trained = 0 if arm.adapter else TRAINED_BYTES * shape.parameters
        trained //= team if compute.strategy == "fsdp2" else 1
        views = [self.shape(name) for name in self.frozen_models(arm) - self.scorers]
        held = views if compute.frozen_views == "with_policy" else []
        weights = sum(one.parameters for one in (shape, *held))  # the first is sampled from
        weights += self.judges("train") if compute.frozen_views == "with_policy" else 0
        passing = max(self._passing_numbers(arm, part, views, team) for part in arm.schedule)
        passing = max(self.number_bytes * passing, self._shared_with_a_server(arm))
        return OVERHEAD_BYTES + trained + self.number_bytes * weights + passing

    def cramped_servers(self, arm: Arm) -> Iterator[tuple[str, int, int]]:
        """For each that has too little memory: the key to raise, and the bytes needed and had."""
        if not (self.backend and self.gpu):
            return
        reply = max(self.reply(part.training.sampling, "train") for part in arm.schedule)
        key = "tensor_parallel" if self.backend.gpus else "shared_memory_share"
        servers = [(key, arm.start, self.server_memory(is_shared=not self.backend.gpus))]
        granted = int(self.backend.scorer_gpus * OWN_MEMORY_SHARE * self.gpu.memory)
        servers += [("scorer_gpus", n, granted) for n in self.frozen_models(arm) & self.scorers]
        for key, name, granted in servers:
            needed = self.least_for_a_server(self.shape(name), reply)
            if needed > granted and name not in self.backend.urls:
                yield key, needed, granted

    @property
    def scorers(self) -> set[str]:
        return {*self.backend.scorers} if self.backend else set()

    def reply(self, sampling: Sampling, split: str) -> int:
        """The most tokens in a reply or an episode."""
        return _longest_reply(sampling, *getattr(self.recipe.data, split).values())

    def server_memory(self, is_shared: bool) -> int:
        """Bytes for one copy of the model and its cache."""
        assert self.backend and self.gpu
        gpus = self.backend.tensor_parallel * OWN_MEMORY_SHARE
        return int(self.gpu.memory * (self.backend.shared_memory_share if is_shared else gpus))

    def least_for_a_server(self, shape: Shape, reply: int) -> int:
        """With room for one reply. It queues the others."""
        numbers = shape.parameters + with_prompt(reply) * shape.cached
        return OVERHEAD_BYTES + self.number_bytes * numbers

    def _shared_with_a_server(self, arm: Arm) -> int:
        """Bytes that it takes of each training process's GPU while it is awake."""
        if not self.backend or self.backend.has_own_gpus(arm.start):
            return 0
        if self.gpu:
            return self.server_memory(is_shared=True)
        reply = max(self.reply(part.training.sampling, "train") for part in arm.schedule)
        return self.least_for_a_server(self.shape(arm.start), reply)

    def evaluation_memory(self) -> int:
        sampling = self.recipe.evaluation
        length = with_prompt(self.reply(sampling, "test"))
        # A rival is chosen with the training graders where the benchmark's cannot be used.
        splits = ("test", "train") if self.recipe.rivals else ("test",)
        judges = self.number_bytes * self.judges(*splits)
        if self.backend:
            reply, shapes = self.reply(sampling, "test"), map(self.shape, self.recipe.models)
            most = max(self.least_for_a_server(shape, reply) for shape in shapes)
            return judges + most // self.backend.tensor_parallel
        copies = 2 if self.precision == "fp32" else 1  # a CPU packs the weights anew
        return (
            OVERHEAD_BYTES
            + judges
            + self.number_bytes
            * max(
                copies * shape.parameters + sampling.batch_rows * length * shape.cached
                for shape in map(self.shape, self.recipe.models)
            )
        )

    def judges(self, *splits: str) -> int:
        """The parameters of the models that grade these problems."""
        data = self.recipe.data
        held_out = ("train",) if "test" in splits and data.held_out_problems else ()
        sources = [one for split in (*splits, *held_out) for one in getattr(data, split).values()]
        models = {model for source in sources for model in models_of(source.grader).values()}
        return sum(map(self._parameters, models))

    def tests(self) -> list[str]:
        """For each reply to a test problem, a model of the size that writes it."""
        recipe, arms = self.recipe, self.recipe.arms().values()
        trained = [arm.start for arm in arms for _ in range(self.runs(arm) * _calls(arm))]
        prompted = [name for name, runs in self._with_rivals().items() for _ in range(runs)]
        return [*recipe.models, *trained, *prompted]

    def evaluation_tokens(self) -> int:
        """For each test problem, over all models."""
        evaluation = self.recipe.evaluation
        return len(self.tests()) * evaluation.samples * self.reply(evaluation, "test")

    def replies_to_choose_rivals(self) -> dict[str, int]:
        """The most by each start, which is if no two benchmarks share a choice."""
        data, rivals = self.recipe.data, self.recipe.rivals
        benchmarks = len(data.test) + bool(data.held_out_problems)
        return dict.fromkeys(self._with_rivals(), benchmarks * rivals.most_replies if rivals else 0)

    def _with_rivals(self) -> dict[str, int]:
        """The runs of each start. A named pair's models are entries of `models`."""
        recipe, starts = self.recipe, {arm.start for arm in self.recipe.students.values()}
        teachers = {
            name: self.runs(teacher)
            for name, teacher in recipe.teachers.items()
            if name in starts and isinstance(teacher, TrainedTeacher)
        }
        return dict.fromkeys(recipe.models, 1) | teachers if recipe.rivals else {}

    def runs(self, arm: Arm) -> int:
        if isinstance(arm, TrainedTeacher) and arm.seed == "each":
            return len(self.recipe.seeds)
        return len(self.recipe.seeds) * arm.repeats if isinstance(arm, Student) else 1

    def frozen_models(self, arm: Arm) -> set[str]:
        """The start is counted whether or not the method keeps a copy of it."""
        names = set[str]()
        for reference in arm.references():
            if reference.target.kind == "pair":
                names |= {*self.recipe.pair(reference.name)}
            elif reference.target.kind == "model":
                names.add(reference.name)
        return names - {arm.start} if arm.adapter else names

    def _passing_numbers(self, arm: Arm, part: PhaseSettings, views: list[Shape], team: int) -> int:
        """A step holds the sampler's cache, and then the views' states and the activations."""
        shape, training = self.shape(arm.start), part.training
        reply = self.reply(training.sampling, "train")
        replies = -(-training.prompts_per_step * rollouts_of(part.method) // team)
        sampling = (
            (0 if self.backend else min(training.batch_rows, replies))
            * with_prompt(reply)
            * shape.cached
        )
        states = replies * reply * sum(view.width for view in views)
        # What the norms and the residual stream keep is float32, also in a pass in bfloat16.
        a_layer = 10 * 4 // self.number_bytes * shape.width + 4 * shape.feed_forward
        a_token = shape.layers * a_layer
        if arm.compute.activation_checkpointing:
            a_token = 2 * shape.layers * shape.width + a_layer
        return max(
            sampling, states + a_token * max(training.micro_batch_tokens, with_prompt(reply))
        )


def _phases_of(part: PhaseSettings) -> Iterator[tuple[Training, int]]:
    for phase in plan_phases(part.method.phases, part.training, TYPICAL_PROBLEMS):
        yield phase.training, 0 if phase.method == "sft" else rollouts_of(part.method)


def rollouts_of(method: Method) -> int:
    if isinstance(method, Attachment):
        return rollouts_of(method.host)
    return getattr(method, "rollouts", 0)


def _longest_reply(sampling: Sampling, *sources: Source) -> int:
    turn, worlds = sampling.max_new_tokens, (source.environment for source in sources)
    return max(
        (min(w.max_turns * turn, w.token_limit(turn)) if w else turn for w in worlds), default=turn
    )


def with_prompt(reply: int) -> int:
    return reply + min(reply, LONGEST_PROMPT)


def _calls(arm: Arm) -> int:
    return arm.method.most_calls if isinstance(arm.method, Strategy) else 1
