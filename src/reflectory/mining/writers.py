"""Roles that only write text. A model of the recipe can play them, or an endpoint."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt

from reflectory.endpoints import Endpoint, Reply
from reflectory.engine import team
from reflectory.engine.model import LanguageModel
from reflectory.engine.resources import Resources
from reflectory.engine.sampler import Sampling, sample
from reflectory.engine.trajectory import Ending
from reflectory.settings import Names
from reflectory.tasks.wording import Context


def _of_its_kind(given: Any) -> Any:
    return Endpoint.model_validate(given) if isinstance(given, dict) else given


Writer = Annotated[str | Endpoint, BeforeValidator(_of_its_kind), Names("model")]


def find_writer(writer: str | Endpoint, resources: Resources) -> LanguageModel | Endpoint:
    return resources.model(writer) if isinstance(writer, str) else writer


class Brief(Sampling):
    """How short replies, such as skills and grades, are drawn."""

    max_new_tokens: PositiveInt = 64
    temperature: NonNegativeFloat = 0.0


def ask(
    writer: str | Endpoint,
    resources: Resources,
    messages: Sequence[str | Context],
    sampling: Sampling,
    seed: int,
) -> list[Reply]:
    if not messages:
        return []
    if isinstance(writer, str):
        return replies_of(resources.model(writer), messages, sampling, seed)
    # Every process of a run must see the same replies, and none be paid for twice.
    texts, system = [] if team.rank() else [*map(str, messages)], resources.chat.system
    own = team.once_per_machine(lambda: writer.write(texts, system, seed, **as_request(sampling)))
    return team.gather(own)[0]


def write_lines(
    model: LanguageModel, messages: Sequence[Context], sampling: Sampling, seed: int
) -> list[str]:
    """Replies, without a last line that was cut off."""
    replies = replies_of(model, messages, sampling, seed)
    return [reply.text.rpartition("\n")[0] if reply.truncated else reply.text for reply in replies]


def replies_of(
    model: LanguageModel, messages: Sequence[str | Context], sampling: Sampling, seed: int
) -> list[Reply]:
    prompts = [model.chat.prompt(m, model.max_length - sampling.max_new_tokens) for m in messages]
    return [
        Reply(model.chat.text_of_reply(one.tokens), one.ending is Ending.TRUNCATED, len(one.tokens))
        for one in sample(model, prompts, sampling, seed)
    ]


def as_request(sampling: Sampling) -> dict[str, Any]:
    """All are sent, so that a server's own defaults never apply."""
    fields = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    return {"max_tokens": sampling.max_new_tokens, **fields}
