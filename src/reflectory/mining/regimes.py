"""The regimes among which a model's reasoning switches, and how often each leads to success."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from safetensors.numpy import load_file, save_file
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from reflectory.engine.generation.episodes import fits
from reflectory.engine.generation.reasoning_steps import as_reply
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.mining.step_states import StepStates
from reflectory.mining.switching import Array, Switching
from reflectory.mining.traces import TracesName, attempts_by_problem
from reflectory.settings import ModelName
from reflectory.storage import read_json, write_json

REGIMES, WEIGHTS = "regimes.json", "regimes.safetensors"
COMPONENTS, WIDTH = 128, 128  # of the PCA, and of the network's hidden layer
UPDATES, BATCH, TEMPERATURE = 300, 256, 0.1
ROUNDS = 50  # of EM


@dataclass(frozen=True)
class Embedding:
    """A small network that puts a step's state on the unit sphere, near the next step's."""

    mean: Tensor  # [hidden size]
    axes: Tensor  # [hidden size, components]
    inner: Tensor  # [components, width]
    outer: Tensor  # [width, size]

    def __call__(self, states: Tensor) -> Tensor:
        return normalize(
            ((states - self.mean) @ self.axes @ self.inner).tanh() @ self.outer, dim=-1
        )

    @classmethod
    def learnt(cls, series: Sequence[Tensor], size: int, seed: int) -> Self:
        random, every = torch.Generator().manual_seed(seed % 2**32), torch.cat([*series])
        centred = every - every.mean(0)
        axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -COMPONENTS:]
        shapes = (axes.shape[1], WIDTH), (WIDTH, size)
        layers = [(torch.randn(s, generator=random) / s[0] ** 0.5).requires_grad_() for s in shapes]
        network = cls(every.mean(0), axes / (centred @ axes).std(), *layers)
        pairs = torch.cat([torch.stack([one[:-1], one[1:]], 1) for one in series])
        owners = torch.cat([torch.full([len(one) - 1], n) for n, one in enumerate(series)])
        optimizer = torch.optim.Adam(layers, 1e-3)
        with torch.enable_grad():
            for _ in range(UPDATES):
                drawn = torch.randperm(len(pairs), generator=random)[:BATCH]
                now, following = network(pairs[drawn]).unbind(1)
                # Other steps of the same reply are no counter-examples.
                is_kin = (owners[drawn] == owners[drawn, None]).fill_diagonal_(False)
                logits = (now @ following.T / TEMPERATURE).masked_fill(is_kin, -torch.inf)
                cross_entropy(logits, torch.arange(len(drawn))).backward()
                optimizer.step()
                optimizer.zero_grad()
        return cls(*(part.detach() for part in vars(network).values()))


class RegimeFitting(StepStates):
    regimes: int = Field(default=4, ge=2, le=12)
    """The number of regimes."""
    dimensions: PositiveInt = 40
    """The size of the vector that each step's hidden state is turned into."""
    seed: int = 0
    """The random seed of the fit."""

    def fit(self, series: Sequence[Tensor]) -> tuple[Embedding, Switching]:
        """Each series is [steps, hidden size], with two steps or more."""
        moves, needed = (
            sum(len(one) - 1 for one in series),
            2 * self.regimes * (self.dimensions + 1),
        )
        if moves < needed:
            raise ReflectoryError(
                f"The replies have {moves:,} pairs of steps in a row, and these regimes need "
                f"{needed:,}. Use more replies, other `step_ends` or fewer `dimensions`."
            )
        embedding = Embedding.learnt(series, self.dimensions, self.seed)
        embedded = [embedding(one).double().numpy() for one in series]
        return embedding, Switching.fitted(embedded, self.regimes, ROUNDS, self.seed)


@dataclass(frozen=True)
class RegimeMap:
    reading: StepStates
    embedding: Embedding
    switching: Switching
    successes: Array  # [regimes]: the share of each one's steps whose reply was right

    def shares(self, states: Tensor) -> Array:
        """[regimes]: how many of a reply's moves each accounts for."""
        shares: Array = self.switching.posterior(self.embedding(states).double().numpy())[0].sum(0)
        return shares

    def promise(self, states: Tensor) -> float:
        """The mean success of its steps' regimes. With too few steps, that of all regimes."""
        shares = self.shares(states) if len(states) > 1 else np.ones_like(self.successes)
        return float(shares @ self.successes / shares.sum())

    def save(self, folder: Path) -> None:
        found = {"successes": self.successes.tolist(), "stays": self.switching.stays.tolist()}
        write_json(folder / REGIMES, {"reading": self.reading.model_dump(), **found})
        arrays = vars(self.embedding) | asdict(self.switching)
        save_file({k: np.ascontiguousarray(v) for k, v in arrays.items()}, folder / WEIGHTS)

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored, arrays = read_json(folder / REGIMES), load_file(folder / WEIGHTS)
        embedding = Embedding(*(torch.tensor(arrays.pop(key)) for key in Embedding.__match_args__))
        reading, successes = StepStates(**stored["reading"]), np.array(stored["successes"])
        return cls(reading, embedding, Switching(**arrays), successes)


class Regimes(RegimeFitting):
    """The regimes of a model's reasoning, for `regime_pruning`."""

    kind: Literal["regimes"]
    traces: TracesName
    """The entry of `traces` that holds the attempts to read."""
    model: ModelName
    """The model whose hidden states are measured as it reads them."""

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        model, traced = (
            resources.model(self.model),
            attempts_by_problem(resources.folder(self.traces)),
        )
        graded = [(problem, a) for problem, own in traced for a in own if a.has_verdict]
        read = [
            (self.at_step_ends(model, as_reply(model, p, a.response)), a.correct)
            for p, a in graded
            if fits(model, Request(p), len(model.chat.reply(a.response)))
        ]
        kept = [(states, bool(correct)) for states, correct in read if len(states) > 1]
        reading = StepStates(layer=self.layer_of(model), step_ends=self.step_ends)
        fitted = RegimeMap(reading, *self.fit([states for states, _ in kept]), np.empty(0))
        shares = np.array([fitted.shares(states) for states, _ in kept])  # [replies, regimes]
        verdicts = np.array([correct for _, correct in kept])
        # A regime that is never seen gets the overall rate.
        successes = (verdicts @ shares + verdicts.mean()) / (shares.sum(0) + 1)
        RegimeMap(reading, fitted.embedding, fitted.switching, successes).save(out)
        return Counter(
            {
                "kept": len(kept),
                "dropped/too_few_steps": len(read) - len(kept),
                "dropped/too_long": len(graded) - len(read),
            }
        )
