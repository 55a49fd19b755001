"""Asking for text, such as a skill or a grade, from a model of the recipe or from an endpoint."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, NonNegativeFloat, PositiveInt

from reflectory.endpoints import Endpoint, Reply
from reflectory.engine import distributed
from reflectory.engine.generation.episodes import generate
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.loading.resources import Resources
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.mining.hosted import play
from reflectory.settings import Names
from reflectory.tasks.problems import Problem, user_message
from reflectory.tasks.prompts import Context

Made = TypeVar("Made")


def _name_or_endpoint(given: Any) -> Any:
    return Endpoint.model_validate(given) if isinstance(given, dict) else given


TextGenerator = Annotated[str | Endpoint, BeforeValidator(_name_or_endpoint), Names("model")]


def find_text_generator(writer: str | Endpoint, resources: Resources) -> Generator | Endpoint:
    return resources.generator(writer) if isinstance(writer, str) else writer


class ShortSampling(Sampling):
    """How short replies, such as skills and grades, are sampled."""

    max_new_tokens: PositiveInt = 64
    temperature: NonNegativeFloat = 0.0


def ask(
    writer: str | Endpoint,
    resources: Resources,
    messages: Sequence[str | Context],
    sampling: Sampling,
    seed: int,
    usable: Callable[[Reply], bool] = lambda reply: True,
) -> list[Reply]:
    """`usable` says which of an endpoint's brief replies are worth keeping."""
    if not messages:
        return []
    if isinstance(writer, str):
        return generate_replies(resources.generator(writer), messages, sampling, seed)
    texts, system = [*map(str, messages)], resources.chat.system

    def write() -> list[Reply]:
        if isinstance(sampling, ShortSampling):
            return write_briefly(writer, texts, system, sampling, seed, usable=usable)
        return writer.write(texts, system, seed, **as_request(sampling))

    return in_one_process(write)


def answer(
    writer: str | Endpoint,
    resources: Resources,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
) -> list[Reply]:
    """A reply to each problem's whole conversation."""
    if not any(problem.is_conversation for problem in problems):
        return ask(writer, resources, [problem.question for problem in problems], sampling, seed)
    if isinstance(writer, str):
        made = generate(resources.generator(writer), [*map(Request, problems)], sampling, seed)
    else:
        made = play_hosted(writer, resources, problems, sampling, seed)
    return [
        Reply(t.text, t.ending is Ending.TRUNCATED, len(t.reply) or t.hosted_tokens) for t in made
    ]


def play_hosted(
    endpoint: Endpoint,
    resources: Resources,
    problems: Sequence[Problem],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    shown: Sequence[Problem] = (),
) -> list[Trajectory]:
    """An ungraded reply or episode for each problem."""
    system, fields = resources.chat.system, as_request(sampling)
    return in_one_process(lambda: play(endpoint, problems, system, fields, seed, label, shown))


def in_one_process(work: Callable[[], list[Made]]) -> list[Made]:
    """Every process of a run must see the same replies, and none be paid for twice."""
    made = distributed.once_per_machine(lambda: [] if distributed.rank() else work())
    return distributed.all_gather_object(made)[0]


def write_briefly(
    endpoint: Endpoint,
    messages: Sequence[str],
    system: str | None,
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    opening: str = "",
    usable: Callable[[Reply], bool] = lambda reply: True,
) -> list[Reply]:
    """Replies that are read for what they say. One that may be only reasoning has no text.

    Some servers do not mark where reasoning begins. So a reply that was cut off is trusted only if
    it starts with the `opening` that the messages ask for.
    """

    def is_answer(reply: Reply) -> bool:
        return not reply.truncated or bool(opening and reply.text.lstrip().startswith(opening))

    def is_worth_keeping(reply: Reply) -> bool:
        return is_answer(reply) and usable(reply)

    fields = as_request(sampling)
    replies = endpoint.write(messages, system, seed, label, is_worth_keeping, **fields)
    return [reply if is_answer(reply) else replace(reply, text="") for reply in replies]


def write_lines(
    generator: Generator, messages: Sequence[Context], sampling: Sampling, seed: int
) -> list[str]:
    """Replies, without a last line that was cut off."""
    replies = generate_replies(generator, messages, sampling, seed)
    return [reply.text.rpartition("\n")[0] if reply.truncated else reply.text for reply in replies]


def generate_replies(
    generator: Generator, messages: Sequence[str | Context], sampling: Sampling, seed: int
) -> list[Reply]:
    chat, limit = generator.chat, generator.max_length - sampling.max_new_tokens
    prompts = [chat.encode_messages([user_message(message)], limit) for message in messages]
    return [
        Reply(chat.text_of_reply(one.tokens), one.ending is Ending.TRUNCATED, len(one.tokens))
        for one in generator.generate(prompts, sampling, seed)
    ]


def as_request(sampling: Sampling) -> dict[str, Any]:
    """The fields of an endpoint's request. Defaults are sent too, since a server has its own."""
    fields = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    return {"max_tokens": sampling.max_new_tokens, **fields}
