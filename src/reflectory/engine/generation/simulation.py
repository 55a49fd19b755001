"""Episodes in which something else answers for the environment, all turns of a kind at once."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from reflectory.engine.generation.episode_state import EpisodeState, record_faults
from reflectory.engine.generation.episodes import encode_prompts, propose
from reflectory.engine.generation.generator import Generator, Sampling
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.seeding import derive_seed
from reflectory.tasks.environments.interface import StepResult
from reflectory.tasks.worker import GradingFault

# Takes episodes with each one's next action. A fault ends its episode as failed.
Respond = Callable[[Sequence[tuple[EpisodeState, str]]], Sequence[StepResult | GradingFault]]


def simulate(
    generator: Generator,
    requests: Sequence[Request],
    sampling: Sampling,
    seed: int,
    respond: Respond,
) -> list[Trajectory]:
    """By the rules of a real episode. Every process must make the same call."""
    chat, most = generator.chat, sampling.max_new_tokens
    made = encode_prompts(generator, requests, most)
    states = [EpisodeState(start, most, generator.max_length) for start in made]
    live, turn = list(range(len(made))), 0
    try:
        while live:
            turns = propose(
                generator, [made[row] for row in live], sampling, derive_seed(seed, turn)
            )
            lengths = {}
            for row, written in zip(live, turns, strict=True):
                length, made[row] = len(written.tokens) - len(made[row].tokens), written
                if written.ending is Ending.STOPPED and length <= states[row].tokens_left:
                    lengths[row] = length
            outcomes, live = respond([(states[row], made[row].text) for row in lengths]), []
            for (row, length), outcome in zip(lengths.items(), outcomes, strict=True):
                state, action = states[row], made[row].text
                if (text := state.act(action, outcome)) is not None:
                    tokens = chat.observation(text, state.problem.tools, action=action)
                    if state.has_room_after(length + len(tokens)):
                        longer = made[row].extended(tokens, Author.ENVIRONMENT, turn=turn)
                        made[row] = replace(longer, dialogue=tuple(state.dialogue))
                        live.append(row)
            turn += 1
    finally:
        for state in states:
            state.session.close()
    record_faults(states)
    return [state.end(written) for state, written in zip(states, made, strict=True)]
