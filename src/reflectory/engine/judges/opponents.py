"""The replies that a pairwise judge compares the policy's with."""

from collections.abc import Sequence

from reflectory.endpoints import Reply
from reflectory.engine import distributed
from reflectory.engine.chat.context_length import UNLIMITED
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.model import LanguageModel
from reflectory.engine.spending import uncounted
from reflectory.engine.trajectory import Ending
from reflectory.tasks.problems import Problem


def greedy_replies(
    model: LanguageModel, problems: Sequence[Problem], max_new_tokens: int
) -> list[Reply]:
    chat, room = model.chat, model.max_length - max_new_tokens
    prompts = {p: chat.encode_messages(p.messages, UNLIMITED, tools=p.tools) for p in problems}
    fitting = {problem: prompt for problem, prompt in prompts.items() if len(prompt) <= room}
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=0)
    with distributed.alone(), uncounted():
        made = LocalGenerator(model).generate([*fitting.values()], sampling, seed=0)
    written = {
        p: Reply(chat.text_of_reply(m.tokens, p.tools), m.ending is Ending.TRUNCATED, len(m.tokens))
        for p, m in zip(fitting, made, strict=True)
    }
    no_room = f"{model.name} has no room for {max_new_tokens:,} tokens after the prompt"
    return [written.get(problem, Reply("", True, 0, no_room)) for problem in problems]
