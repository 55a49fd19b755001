"""From requests to trajectories, of one turn or of many."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby, repeat

from reflectory.engine import distributed
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.generation.episode_state import EpisodeState, record_faults
from reflectory.engine.generation.generator import (
    Completion,
    DecodingHook,
    Generator,
    Sampling,
    TurnHandler,
)
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens
from reflectory.engine.spending import spend_steps
from reflectory.engine.trajectory import POLICY, Author, Ending, Request, Trajectory
from reflectory.errors import ReflectoryError
from reflectory.tasks.prompts import Context


def encode_prompts(
    model: LanguageModel | Generator, requests: Sequence[Request], reserved: int
) -> list[Trajectory]:
    """Each request's prompt, which leaves `reserved` tokens of the context free."""
    encoded: dict[object, ModelInput] = {}  # a group's requests are mostly alike
    starts = []
    for request in requests:
        messages, tools = request.messages_for(POLICY), request.problem.tools
        if (key := (repr(messages), tools)) not in encoded:
            limit = model.max_length - reserved
            encoded[key] = model.chat.encode_messages(messages, limit, tools=tools)
        starts.append(Trajectory(request).extended(encoded[key].ids, Author.PROMPT))
    return starts


def fits(model: LanguageModel | Generator, request: Request, reserved: int) -> bool:
    """Whether its prompt leaves so many tokens of the context free."""
    [start] = encode_prompts(model, [request], -sys.maxsize)
    return len(start.tokens) + reserved <= model.max_length


def append_turns(
    start: Trajectory, chat: Chat, dialogue: Sequence[str], author: Author
) -> Trajectory:
    """Go on with actions and observations that are given as text."""
    turns = chat.turns(dialogue, start.request.problem.tools)
    for place, (_, tokens) in enumerate(turns, len(start.dialogue)):
        start = start.extended(tokens, Author.ENVIRONMENT if place % 2 else author, turn=place // 2)
    return replace(start, dialogue=(*start.dialogue, *(text for text, _ in turns)))


def with_prompt(
    model: LanguageModel | Generator,
    written: Trajectory,
    contexts: Mapping[str, Context] | None = None,
    reserved: int = 0,
) -> Trajectory:
    """The same turns after another prompt, by default the bare question."""
    skipped = written.prompt_length
    request = replace(written.request, contexts=contexts or {})
    [start] = encode_prompts(model, [request], len(written.tokens) - skipped + reserved)
    arrays = ("tokens", "authors", "turns", "sampler_logprobs")
    joined = {name: getattr(start, name) + getattr(written, name)[skipped:] for name in arrays}
    joined["sampler_gaps"] = start.gaps + written.gaps[skipped:]
    return replace(written, request=request, **joined)


def generate(
    generator: Generator,
    requests: Sequence[Request],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    hook: DecodingHook | None = None,
) -> list[Trajectory]:
    """A reply to each request, or a whole episode if its problem has an environment."""
    if hook and any(request.problem.environment for request in requests):
        raise ReflectoryError("A decoding variant is for single answers, and cannot play episodes.")
    starts = encode_prompts(generator, requests, sampling.max_new_tokens)
    return run_episodes(generator, starts, sampling, seed, label, hook=hook)


def run_episodes(
    generator: Generator,
    starts: Sequence[Trajectory],
    sampling: Sampling,
    seed: int,
    label: str | None = None,
    extra_turns: float = math.inf,
    hook: DecodingHook | None = None,
) -> list[Trajectory]:
    """Go on from each start for at most `extra_turns`. Only an environment gives a reward here."""
    chat, most = generator.chat, sampling.max_new_tokens
    episodes = {
        row: EpisodeState(start, most, generator.max_length, extra_turns)
        for row, start in enumerate(starts)
        if start.request.problem.environment
    }
    limits = {row: e.first_turn_tokens for row, e in episodes.items() if e.first_turn_tokens < most}
    if limits and len(limits) == len(starts):
        sampling = sampling.model_copy(update={"max_new_tokens": max(limits.values())})
    handler = TurnHandler(
        lambda row, tokens: _answer(episodes[row], chat, tokens) if row in episodes else (),
        room=max((episode.tokens_left for episode in episodes.values()), default=0),
    )
    try:
        completions = generator.generate(
            [start.model_input for start in starts],
            sampling,
            seed,
            label=label,
            turn_handler=handler if episodes else None,
            hook=hook,
        )
    finally:
        for episode in episodes.values():
            episode.session.close()
    for row, limit in limits.items():
        completions[row] = _cut_off(completions[row], limit)
    written = [_completed(*pair, chat) for pair in zip(starts, completions, strict=True)]
    if not episodes:
        return written
    # An episode's state is known only to the process that played it.
    own = distributed.rank_range(len(starts))
    played = [episodes[row] for row in own if row in episodes]
    distributed.run_on_every_rank(lambda: record_faults(played))
    ended = [episodes[row].end(written[row]) if row in episodes else written[row] for row in own]
    made = list(chain(*distributed.all_gather_object(ended)))
    # A turn that was cut off never reached the environment.
    turns = ((len(made[row].dialogue) - len(starts[row].dialogue)) // 2 for row in episodes)
    spend_steps(real=sum(turns) - sum(made[row].ending is Ending.TRUNCATED for row in episodes))
    return made


def propose(
    generator: Generator, starts: Sequence[Trajectory], sampling: Sampling, seed: int
) -> list[Trajectory]:
    """One more turn for each start. It is not carried out, and has no reward."""
    completions = generator.generate([start.model_input for start in starts], sampling, seed)
    return [_completed(*pair, generator.chat) for pair in zip(starts, completions, strict=True)]


def _answer(episode: EpisodeState, chat: Chat, turn: Tokens) -> Tokens:
    """The tokens that answer a turn, or none if the episode is over."""
    if len(turn) > episode.tokens_left:
        return ()  # it counts as cut off at that limit, so it is not carried out
    tools = episode.problem.tools
    action = chat.text_of_reply(turn, tools)
    if (text := episode.act(action)) is None:
        return ()
    observation = chat.observation(text, tools, action=action)
    return observation if episode.has_room_after(len(turn) + len(observation)) else ()


def _cut_off(turn: Completion, limit: int) -> Completion:
    """A generator has one limit for all its rows, and this row's was lower."""
    if len(turn.tokens) <= limit:
        return turn
    tokens, logprobs, gaps = turn.tokens[:limit], turn.logprobs[:limit], turn.sampler_gaps[:limit]
    return Completion(tokens, logprobs, Ending.TRUNCATED, gaps)


def _completed(start: Trajectory, completion: Completion, chat: Chat) -> Trajectory:
    """The start, followed by the completion. Its `text` is that of the last turn."""
    turn, all_gaps = len(start.dialogue) // 2, completion.sampler_gaps or repeat(0.0)
    written = zip(completion.tokens, completion.logprobs, all_gaps, strict=False)
    for is_observation, run in groupby(written, key=lambda one: math.isnan(one[1])):
        tokens, logprobs, gaps = zip(*run, strict=True)
        author = Author.ENVIRONMENT if is_observation else Author.POLICY
        start, turn = start.extended(tokens, author, logprobs, turn, gaps), turn + is_observation
    problem = start.request.problem
    text = chat.text_of_reply(tokens, problem.tools if problem.environment else "")
    return replace(start, ending=completion.ending, text=text)
