"""One layer's hidden states as a model reads a reply, and those at the ends of its steps."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from reflectory.engine.generation.reasoning_steps import ReasoningSteps
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import Size, pass_flops, spend
from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.settings import Settings

USUAL_DEPTH = 20 / 28


class StepStates(Settings):
    layer: PositiveInt | None = None
    """The layer whose hidden states are read, counted from 1. By default, it is the one at 20/28 of
    the depth."""
    step_ends: tuple[str, ...] = Field(default=("\n\n",), min_length=1)
    """A reasoning step ends wherever the reply has one of these texts."""

    def layer_of(self, model: LanguageModel) -> int:
        depth = len(model.layers())
        if not 0 < (layer := self.layer or round(USUAL_DEPTH * depth)) <= depth:
            raise ReflectoryError(f"{model.name} has {depth} layers that can be read, not {layer}.")
        return layer

    def steps(self, model: LanguageModel, reply: Sequence[int]) -> list[slice]:
        return ReasoningSteps(step_ends=self.step_ends).steps(model.chat, reply)

    def at_step_ends(self, model: LanguageModel, trace: Trajectory) -> Tensor:
        """[steps, hidden size]. The last step counts for nothing, since it may be unfinished."""
        ends = [step.stop - 1 for step in self.steps(model, trace.reply)[:-1]]
        return hidden_states(model, trace, self.layer_of(model))[trace.prompt_length :][ends]


@torch.no_grad()
def hidden_states(model: LanguageModel, trace: Trajectory, layer: int) -> Tensor:
    """[tokens, hidden size], as that layer puts them out."""
    outputs = []
    with model.layers()[layer - 1].register_forward_hook(lambda *call: outputs.append(call[-1])):
        model.hidden_states([trace.model_input], [[0]])
    spend("scored", len(trace.reply), pass_flops(Size.of(model), [trace.model_input], 0))
    # The last, since a model's first image brings a trial pass before it.
    hidden: Tensor = outputs[-1][0] if isinstance(outputs[-1], tuple) else outputs[-1]
    return hidden[0].float().cpu()
