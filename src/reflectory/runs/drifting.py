"""`reflectory.measure_drift`, with the figures that the report gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reflectory.engine import distributed
from reflectory.engine.loading.precision import Precision
from reflectory.engine.loading.pretrained import load_tokenizer
from reflectory.errors import ReflectoryError
from reflectory.evaluation.drift import Drift, summarise_drift
from reflectory.evaluation.report.drifts import interval, size
from reflectory.runs.models import ModelLike, model_folder, name_of, resources_of
from reflectory.settings import parse


@dataclass(frozen=True)
class DriftResult:
    """What `measure_drift` returns."""

    value: float
    """The mean KL divergence from the start to the model, in nats a token."""
    low: float
    """The lower end of its 95% interval over the prompts."""
    high: float
    """The upper end of that interval."""
    changed: float
    """The share of places at which the model's likeliest next token is not the start's."""
    prompts: int
    """How many prompts it was measured on."""
    is_readable: bool
    """Whether the tokenizer could spell most of the prompts. If not, the figures say little."""

    def __str__(self) -> str:
        return f"A drift of {interval(vars(self))} nats a token, whose size is {size(vars(self))}"


def measure_drift(
    model: ModelLike,
    start: ModelLike,
    prompts: Sequence[str] | None = None,
    *,
    max_new_tokens: int | None = None,
    chat: Mapping[str, Any] | None = None,
    precision: Precision | None = None,
) -> DriftResult:
    """Measure how far training has moved a model from its start, on prompts outside its task.

    Args:
        model: A Hub name, a folder, or what `train` returned.
        start: The model that it was trained from.
        prompts: Requests on which it should stay as it was. By default, they are 24 everyday ones.
        max_new_tokens: How many tokens of each of the start's replies the two are compared on.
        chat: How the models are prompted, as in `evaluate`. Its `system` prompt is left out.
        precision: The floating-point type to compute in, as in `train`.
    """
    distributed.init_process_group()
    keys = {"prompts": prompts, "max_new_tokens": max_new_tokens}
    given = {key: value for key, value in keys.items() if value is not None}
    drift: Drift = parse(Drift, given, "", "The call of `measure_drift`")
    name, start_name = name_of(model), name_of(start, "start")
    folder, origin = model_folder(name), model_folder(start_name)
    if load_tokenizer(folder).get_vocab() != load_tokenizer(origin).get_vocab():
        raise ReflectoryError(
            f"{name} has another tokenizer than {start_name}, its supposed start."
        )
    resources = resources_of({}, chat, precision)
    if not (replies := drift.replies_of(resources.frozen(origin, start_name))):
        raise ReflectoryError(f"Fewer than two of the prompts fit in the context of {start_name}.")
    return DriftResult(**summarise_drift([replies.drift_of(resources.frozen(folder, name))]))
