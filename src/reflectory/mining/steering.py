"""A direction in a model's hidden states that leads away from reflecting, towards working on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from reflectory.engine.chat.encoding import END_THINK
from reflectory.engine.generation.reasoning_steps import ReasoningSteps, as_reply
from reflectory.engine.loading.resources import Resources
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import Size, pass_flops, spend
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.mining.traces import TracesName, attempts_by_problem
from reflectory.settings import ModelName, Settings
from reflectory.storage import write_json
from reflectory.tables import write_table

STEERING = "steering.json"
THOUGHTS = "thoughts.parquet"
USUAL_DEPTH = 20 / 28


@dataclass(frozen=True)
class Thought:
    problem_id: str
    label: str
    text: str


class Steering(Settings):
    """A steering vector for `seal`, which makes a model reflect less when added to one layer."""

    kind: Literal["steering"]
    traces: TracesName
    """The entry of `traces` that holds the attempts to read."""
    model: ModelName
    """The model whose hidden states are measured as it reads the attempts."""
    layer: PositiveInt | None = None
    """The layer to steer, counted from 1. By default, it is the one at 20/28 of the depth."""
    per_verdict: PositiveInt = 500
    """The most correct attempts to read, and also the most wrong ones."""
    step_ends: tuple[str, ...] = Field(default=("\n\n",), min_length=1)
    """A reasoning step ends wherever the reply has one of these texts."""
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
        depth = len(model.layers())
        if not 0 < (layer := self.layer or round(USUAL_DEPTH * depth)) <= depth:
            raise ReflectoryError(
                f"{self.model} has {depth} layers that can be steered, not {layer}."
            )
        traced = attempts_by_problem(resources.folder(self.traces))
        thoughts, sums = [], torch.zeros(2, model.config.hidden_size)  # others', execution's
        for verdict in (True, False):
            chosen = [
                (p, a.response)
                for p, own in traced
                for a in own
                if a.has_verdict and a.correct == verdict
            ]
            for problem, text in chosen[: self.per_verdict]:
                for step, state in self._thoughts(model, as_reply(model, problem, text), layer):
                    thoughts.append(Thought(problem.id, self.label(step), step))
                    sums[int(thoughts[-1].label == "execution")] += state
        counts = Counter(thought.label for thought in thoughts)
        if not 0 < counts["execution"] < len(thoughts):
            raise ReflectoryError(
                f"'{self.traces}' has {len(thoughts)} thoughts that follow a step's end, and "
                f"{counts['execution']} of them are execution. A vector needs both kinds: trace "
                "more, or change `step_ends`, `reflection` or `transition`."
            )
        vector = sums[1] / counts["execution"] - sums[0] / (len(thoughts) - counts["execution"])
        write_table(out / THOUGHTS, Thought, thoughts)
        found = {"layer": layer, "step_ends": self.step_ends, "vector": vector.tolist()}
        write_json(out / STEERING, found)
        return counts

    def _thoughts(
        self, model: LanguageModel, trace: Trajectory, layer: int
    ) -> Iterator[tuple[str, Tensor]]:
        """Each with the state at the token before it."""
        states = hidden_states(model, trace, layer)[trace.prompt_length :]
        steps = ReasoningSteps(step_ends=self.step_ends).steps(model.chat, trace.reply)
        texts = [model.chat.decode(trace.reply[step]) for step in steps]
        for earlier, text, step in zip(texts, texts[1:], steps[1:], strict=False):
            if END_THINK in earlier:
                return
            if text.strip():
                yield text, states[step.start - 1]


@torch.no_grad()
def hidden_states(model: LanguageModel, trace: Trajectory, layer: int) -> Tensor:
    """[tokens, hidden size], as that layer puts them out."""
    outputs = []
    with model.layers()[layer - 1].register_forward_hook(lambda *call: outputs.append(call[-1])):
        model.hidden_states([trace.model_input], [[0]])
    spend("scored", len(trace.reply), pass_flops(Size.of(model), [trace.model_input], 0))
    hidden: Tensor = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
    return hidden[0].float().cpu()
