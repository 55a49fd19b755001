"""Showing a problem to a model with an instruction, or after solved examples."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from reflectory.engine.chat.context_length import UNLIMITED
from reflectory.engine.generation.generator import Generator
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.evaluation.benchmarks import Evaluation
from reflectory.tasks.environments.settings import environment_of
from reflectory.tasks.environments.turns import episode_messages
from reflectory.tasks.messages import Message, checked, split_calls
from reflectory.tasks.problems import Attempt, Problem
from reflectory.tasks.prompts import fill

FEWEST_ROWS = 8  # in a batch, however long the examples are


@dataclass(frozen=True)
class _Prompted(Request):
    """Only the model reads these messages. Graders and environments get the problem as it is."""

    messages: Sequence[Message] = ()

    def messages_for(self, reader: str | None) -> list[Message]:
        return list(self.messages)


@dataclass(frozen=True)
class RivalPrompt:
    name: str
    instruction: str = ""
    examples: tuple[Problem, ...] = ()  # each with a `solution` or a `dialogue`

    def messages(self, problem: Problem) -> list[Message]:
        """The examples come after the problem's own system prompt, as earlier turns."""
        system, turns = self._asking(problem)
        shown: list[Message] = []
        for example in self.examples:
            own_system, (first, *rest) = self._asking(example)
            if own_system and own_system != system:  # its reply may make no sense without it
                first = {**first, "content": f"{own_system[0]['content']}\n\n{first['content']}"}
            shown += [first, *rest, *_replies(example)]
        return [*system, *shown, *turns]

    def fitted(self, problem: Problem, generator: Generator, reply: int) -> "RivalPrompt":
        """As much of it as leaves room for the reply. The last examples go first."""

        def with_first(count: int) -> RivalPrompt:
            return replace(self, examples=self.examples[:count])

        def overflows(count: int) -> bool:
            room = _room(problem, generator, reply) if count else reply
            return not fits(with_first(count).messages(problem), problem, generator, room)

        if not overflows(len(self.examples)):
            return self
        fitting = bisect_left(range(len(self.examples)), True, key=overflows)
        return with_first(fitting - 1) if fitting else RivalPrompt(self.name)

    def attempts(
        self,
        generator: Generator,
        problems: Sequence[Problem],
        evaluation: Evaluation,
        label: str | None = None,
    ) -> list[Attempt]:
        return attempts_with([self], generator, problems, evaluation, label)[0]

    def _asking(self, problem: Problem) -> tuple[list[Message], list[Message]]:
        """Its system message if it has one, and its other messages."""
        wording = self.instruction
        if "{question}" not in wording:
            wording = "\n\n".join(filter(None, ["{question}", wording]))
        messages = problem.messages_ending_in(fill(wording, question=problem.question))
        has_system = messages[0]["role"] == "system"
        return messages[:has_system], messages[has_system:]


def attempts_with(
    prompts: Sequence[RivalPrompt],
    generator: Generator,
    problems: Sequence[Problem],
    evaluation: Evaluation,
    label: str | None = None,
) -> list[list[Attempt]]:
    """For each prompt. One call serves all, since a call ends by waiting for its longest reply."""
    reply = evaluation.max_new_tokens

    def shown(prompt: RivalPrompt, problem: Problem) -> list[Message]:
        return prompt.fitted(problem, generator, reply).messages(problem)

    def tokens(messages: list[Message]) -> int:
        return reply + len(generator.chat.encode_messages(messages, UNLIMITED, tools=typical.tools))

    # Each row of a batch caches the examples, so fewer rows fit in the memory of a plain test.
    typical = sorted(problems, key=lambda problem: len(problem.question))[len(problems) // 2]
    share = tokens(typical.messages) / max(tokens(shown(one, typical)) for one in prompts)
    rows = min(max(int(share * evaluation.batch_rows), FEWEST_ROWS), evaluation.batch_rows)
    requests = [_Prompted(p, messages=shown(prompt, p)) for prompt in prompts for p in problems]
    made = evaluation.model_copy(update={"batch_rows": rows}).answers(generator, requests, label)
    each = len(made) // len(prompts)
    return [made[first : first + each] for first in range(0, len(made), each)]


def fits(messages: Sequence[Message], problem: Problem, generator: Generator, room: int) -> bool:
    """Whether the model's template takes these messages, and its context has `room` after them."""
    try:
        generator.chat.encode_messages(messages, generator.max_length - room, tools=problem.tools)
    except ReflectoryError:
        return False
    return True


def _room(problem: Problem, generator: Generator, reply: int) -> int:
    """An episode's limit may exceed a small context, which then is shared with the examples."""
    if not problem.environment:
        return reply
    episode = environment_of(problem.environment).token_limit(reply)
    return max(reply, min(episode, generator.max_length // 2))


def _replies(example: Problem) -> list[Message]:
    if example.dialogue:
        return episode_messages(example, example.solution_turns)
    said, calls = split_calls(example.solution or "")
    return checked([{"role": "assistant", "content": said, "tool_calls": calls}])
