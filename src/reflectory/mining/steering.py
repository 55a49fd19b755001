"""A direction in a model's hidden states that leads away from reflecting, towards working on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from reflectory.engine.chat.reply_format import END_THINK
from reflectory.engine.generation.reasoning_steps import as_reply
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.mining.step_states import StepStates, hidden_states
from reflectory.mining.traces import TracesName, attempts_by_problem
from reflectory.settings import ModelName
from reflectory.storage import read_json, write_json
from reflectory.tables import write_table

STEERING = "steering.json"
THOUGHTS = "thoughts.parquet"
ORDINARY_STATES = 50_000  # about the most that the covariance is taken from


@dataclass(frozen=True)
class Thought:
    problem_id: str
    label: str
    text: str


class Steering(StepStates):
    """A steering vector for `seal` and `mid_steer`, which makes a model reflect less."""

    kind: Literal["steering"]
    traces: TracesName
    """The entry of `traces` that holds the attempts to read."""
    model: ModelName
    """The model whose hidden states are measured as it reads the attempts."""
    per_verdict: PositiveInt = 500
    """The most correct attempts to read, and also the most wrong ones."""
    reflection: tuple[str, ...] = ("^wait", "verify", "check", "make sure", "hold on")
    """A step that contains one of these phrases, in upper or lower case, counts as a reflection.
    A phrase that begins with ^ counts only at the start of a step."""
    transition: tuple[str, ...] = ("^alternatively", "another way", "another approach")
    """Phrases that mark a step as a change of approach. They are matched as `reflection`'s are."""

    def label(self, thought: str) -> str:
        text = "^" + thought.strip().casefold()
        for name, phrases in {"reflection": self.reflection, "transition": self.transition}.items():
            if any(phrase.casefold() in text for phrase in phrases):
                return name
        return "execution"

    def run(self, resources: Resources, out: Path) -> Counter[str]:
        model = resources.model(self.model)
        layer = self.layer_of(model)
        traced = attempts_by_problem(resources.folder(self.traces))
        thoughts, sums = [], torch.zeros(2, model.config.hidden_size)  # others', execution's
        graded = [(problem, a) for problem, own in traced for a in own if a.has_verdict]
        by_verdict = (
            [one for one in graded if one[1].correct == wanted] for wanted in (True, False)
        )
        chosen, ordinary = [one for own in by_verdict for one in own[: self.per_verdict]], []
        for problem, attempt in chosen:
            trace = as_reply(model, problem, attempt.response)
            states = hidden_states(model, trace, layer)[trace.prompt_length :]
            ordinary.append(states[:: ceil(len(states) * len(chosen) / ORDINARY_STATES)].clone())
            for step, state in self._thoughts(model, trace, states):
                thoughts.append(Thought(problem.id, self.label(step), step))
                sums[int(thoughts[-1].label == "execution")] += state
        counts = Counter(thought.label for thought in thoughts)
        if not 0 < counts["execution"] < len(thoughts):
            raise ReflectoryError(
                f"'{self.traces}' has {len(thoughts)} thoughts that follow a step's end, and "
                f"{counts['execution']} of them are execution. A vector needs both kinds: trace "
                "more, or change `step_ends`, `reflection` or `transition`."
            )
        source = sums[0] / (len(thoughts) - counts["execution"])
        vector = sums[1] / counts["execution"] - source
        mean, gauge = gauge_of(source, torch.cat(ordinary))
        write_table(out / THOUGHTS, Thought, thoughts)
        found = {"layer": layer, "step_ends": self.step_ends, "vector": vector.tolist()}
        write_json(out / STEERING, found | {"mean": mean.tolist(), "gauge": gauge.tolist()})
        return counts

    def _thoughts(
        self, model: LanguageModel, trace: Trajectory, states: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        """Each with the state at the token before it."""
        steps = self.steps(model, trace.reply)
        texts = [model.chat.decode(trace.reply[step]) for step in steps]
        for earlier, text, step in zip(texts, texts[1:], steps[1:], strict=False):
            if END_THINK in earlier:
                return
            if text.strip():
                yield text, states[step.start - 1]


def gauge_of(source: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """The mean m of [count, hidden size] states, and a v for which v . (h - m) is 1 at the source.

    Of all such v, it varies least over the states.
    """
    mean, states = states.double().mean(0), states.double()
    towards = source.double() - mean
    # States are float32 at best, so any less variance than this is their rounding.
    whitened = torch.linalg.pinv(states.T.cov(), rtol=1e-10, hermitian=True) @ towards
    return mean, (whitened / (whitened @ towards)).nan_to_num(0, 0, 0)


def read_steering(resources: Resources, name: str, model: LanguageModel) -> dict[str, Any]:
    mined: dict[str, Any] = read_json(resources.folder(name) / STEERING)
    if len(mined["vector"]) != model.config.hidden_size or mined["layer"] > len(model.layers()):
        raise ReflectoryError(
            f"'{name}' was mined from a model of another shape than {model.name}."
        )
    return mined
