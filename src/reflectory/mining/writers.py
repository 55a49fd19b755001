"""Roles that only write text. A model of the recipe can play them, or an endpoint."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt

from reflectory.endpoints import Endpoint
from reflectory.engine.model import LanguageModel
from reflectory.engine.sampler import Sampling, sample
from reflectory.engine.trajectory import Ending
from reflectory.settings import Names
from reflectory.tasks.wording import Context


def _of_its_kind(given: Any) -> Any:
    return Endpoint.model_validate(given) if isinstance(given, dict) else given


Writer = Annotated[str | Endpoint, BeforeValidator(_of_its_kind), Names("model")]


class Brief(Sampling):
    max_new_tokens: PositiveInt = 64
    temperature: NonNegativeFloat = 0.0


def write_lines(
    model: LanguageModel, messages: Sequence[Context], sampling: Sampling, seed: int
) -> list[str]:
    """Replies, without a last line that was cut off."""
    prompts = [model.chat.prompt(m, model.max_length - sampling.max_new_tokens) for m in messages]
    made = sample(model, prompts, sampling, seed)
    texts = ((model.chat.text_of_reply(one.tokens), one.ending) for one in made)
    return [text if end is Ending.STOPPED else text.rpartition("\n")[0] for text, end in texts]


def as_request(sampling: Sampling) -> dict[str, Any]:
    """All are sent, so that a server's own defaults never apply."""
    fields = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    return {"max_tokens": sampling.max_new_tokens, **fields}
