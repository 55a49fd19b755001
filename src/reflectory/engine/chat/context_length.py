"""How many tokens a model can read."""

from collections.abc import Sequence
from typing import Any

from reflectory.engine.chat.encoding import Chat
from reflectory.images.references import images_in
from reflectory.progress import note
from reflectory.tasks.messages import text_of
from reflectory.tasks.problems import Problem

UNLIMITED = 2**31
SEAM_TOKENS = 16  # what a turn's markup may take beyond that of the first prompt
TOOL_INSTRUCTION_BYTES = 2000  # far more than any wording that explains how to call a tool


def context_length(config: Any) -> int:
    """The most tokens in one sequence, prompt and reply together.

    Past their original length, LongRoPE and dynamic RoPE change their frequencies for a whole
    forward pass. A row would then depend on its batch-mates, and cached keys would be stale. So
    their context ends where that begins, which for dynamic RoPE is `max_position_embeddings`.
    """
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    of_each_layer_type = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    lengths = [
        parameters.get("original_max_position_embeddings")
        for parameters in of_each_layer_type
        if parameters.get("rope_type") == "longrope"
    ]
    lengths.append(getattr(config, "max_position_embeddings", None))
    return min((length for length in lengths if length and length > 0), default=UNLIMITED)


def solution_tokens(chat: Chat, problem: Problem) -> int:
    if problem.is_conversation and not problem.environment:
        return len(chat.solution(problem))
    return sum(len(tokens) for _, tokens in chat.turns(problem.solution_turns, problem.tools))


def demonstrations_that_fit(solved: Sequence[Problem], chat: Chat, context: int) -> list[Problem]:
    """Curation cannot measure what is traced, imported or mined after it."""
    template = len(chat.prompt("?", UNLIMITED)) + SEAM_TOKENS

    def fits(problem: Problem) -> bool:
        if most_tokens([problem.question, *problem.solution_turns], problem, template) <= context:
            return True
        prompt = chat.encode_messages(problem.messages, UNLIMITED, tools=problem.tools)
        return len(prompt) + solution_tokens(chat, problem) <= context

    kept = [*filter(fits, solved)]
    if left_out := len(solved) - len(kept):
        note(f"{left_out:,} demonstrations do not fit in {context:,} tokens, and are left out.")
    return kept


def most_tokens(turns: Sequence[str], problem: Problem, template: int) -> int:
    """No token is shorter than a byte, so most texts are known to fit without being tokenized."""
    tools = 2 * len(problem.tools.encode()) + TOOL_INSTRUCTION_BYTES if problem.tools else 0
    others = [*map(text_of, problem.messages_ending_in(""))] if problem.is_conversation else []
    if any(map(images_in, [*others, *turns])):
        return 2 * UNLIMITED  # only a processor can tell
    return sum(len(turn.encode()) + template for turn in [*others, *turns]) + tools
