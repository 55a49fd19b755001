"""How long a recipe takes on a kind of GPU, by arithmetic.

Decoding reads the weights once for each step and a reply's cache once for each token. Scoring and
training are matrix products, and passes over the vocabulary in float32.
"""

import math
from dataclasses import dataclass

from reflectory.engine.generation.generator import Sampling
from reflectory.engine.vllm.client import CONCURRENCY
from reflectory.methods.arms import Arm
from reflectory.training.settings import Training
from reflectory.workspace.cli.demands import OVERHEAD_BYTES, PROMPT_TOKENS, Demands, Shape
from reflectory.workspace.config.gpus import Gpu

# Assumed shares of the makers' peak figures
BANDWIDTH_SHARE, FLOPS_SHARE = 0.8, 0.33
# Seconds for each decoding step's small kernels and waits. The server's is assumed, and our own is
# from `make gpu` on an H100, with 28 layers.
SERVER_STEP, OWN_STEP = 1.2e-3, 5.5e-3
VOCABULARY_BYTES = 32  # that are read or written for each logit of one model


@dataclass(frozen=True)
class Durations:
    demands: Demands
    gpu: Gpu

    def training(self, arm: Arm) -> float:
        """Seconds for one run."""
        phases = self.demands.phases(arm)
        return sum(own.steps * self.step(arm, own, rollouts) for own, rollouts in phases)

    def step(self, arm: Arm, training: Training, rollouts: int) -> float:
        demands, compute, backend = self.demands, arm.compute, self.demands.backend
        shape, length = demands.shape(arm.start), demands.reply(training.sampling, "train")
        replies = training.prompts_per_step * max(rollouts, 1)
        tokens = replies * length / (team := compute.processes * compute.machines)
        passes = 4 if compute.activation_checkpointing else 3  # a backward pass costs two
        if not rollouts:
            return tokens * passes * self._forward(shape, length)
        forward = (passes + bool(backend)) * self._forward(shape, length)
        forward += sum(self._forward(demands.shape(n), length) for n in demands.frozen_models(arm))
        own_gpus = backend.gpus * compute.machines if backend else 0
        sampling = self._decoding(
            shape, training.sampling, replies, length, own_gpus or team, not own_gpus, team
        )
        learning = tokens * forward
        return max(sampling, learning) if training.rollouts_ahead else sampling + learning

    def evaluation(self, problems: int) -> float:
        """Seconds to test every model, one after another, and to choose the rival prompts."""
        demands, recipe = self.demands, self.demands.recipe
        replies = [(name, problems * recipe.evaluation.samples) for name in demands.tests()]
        replies += demands.replies_to_choose_rivals().items()
        length = demands.reply(recipe.evaluation, "test")
        gpus = demands.backend.frozen_gpus if demands.backend else 1
        return sum(
            self._decoding(shape, recipe.evaluation, count, length, gpus, is_shared=False)
            for shape, count in ((demands.shape(name), count) for name, count in replies)
        )

    def _forward(self, shape: Shape, length: int) -> float:
        """Seconds for one token of a reply."""
        attention = 2 * shape.layers * shape.width * (length + 2 * PROMPT_TOKENS)
        products = (2 * shape.parameters + attention) / self._flops
        return products + VOCABULARY_BYTES * shape.vocabulary / self._bandwidth

    def _decoding(
        self,
        shape: Shape,
        sampling: Sampling,
        replies: int,
        length: int,
        gpus: int,
        is_shared: bool,
        clients: int = 1,  # processes that send requests
    ) -> float:
        backend, size = self.demands.backend, self.demands.number_bytes
        together = backend.tensor_parallel if backend else 1  # GPUs that hold one copy
        own = math.ceil(replies / (copies := max(gpus // together, 1)))
        weights, cache = size * shape.parameters, size * shape.cached * (PROMPT_TOKENS + length / 2)
        rows = float(min(own, sampling.batch_rows))
        if backend:
            room = self.demands.server_memory(is_shared) - weights - OVERHEAD_BYTES
            rows = max(min(own, CONCURRENCY * clients / copies, room / cache), 1)
        reading = max(weights / self._bandwidth, 2 * shape.parameters * rows / self._flops)
        a_step = (reading + rows * cache / self._bandwidth) / together
        return length * own / rows * (a_step + (SERVER_STEP if backend else OWN_STEP))

    @property
    def _bandwidth(self) -> float:
        return BANDWIDTH_SHARE * self.gpu.bandwidth

    @property
    def _flops(self) -> float:
        is_fp32 = self.demands.precision == "fp32"
        return FLOPS_SHARE * (self.gpu.fp32_flops if is_fp32 else self.gpu.bf16_flops)
