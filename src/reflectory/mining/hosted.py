"""A hosted model's replies to whole conversations, and its episodes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from reflectory.endpoints import Conversation, Endpoint, Reply
from reflectory.engine.generation.episode_state import EpisodeState, record_faults
from reflectory.engine.trajectory import Ending, Request, Trajectory
from reflectory.progress import progress
from reflectory.tasks.environments.calls import read_calls
from reflectory.tasks.environments.turns import episode_messages
from reflectory.tasks.hosted_messages import as_sent, opening_conversations
from reflectory.tasks.messages import Message, with_calls
from reflectory.tasks.problems import Problem

MOST_OPEN = 256  # episodes, each with a live environment. No `concurrency` is higher.
BYTES_PER_TOKEN = 4  # for an observation, since the model's tokenizer is not known


def play(
    endpoint: Endpoint,
    problems: Sequence[Problem],
    system: str | None,
    sampling: Mapping[str, Any],
    seed: int,
    label: str | None = None,
    shown: Sequence[Problem] = (),
) -> list[Trajectory]:
    """An ungraded reply or episode for each problem.

    The trajectories have text and no ids. `sampling` holds the fields of a request. `shown` are
    the problems in the words that the model reads, if those are others.
    """
    openings = opening_conversations(shown or problems, system)
    plays = [
        _Play(problem, opening, sampling["max_tokens"])
        for problem, (_, opening) in zip(problems, openings, strict=True)
    ]
    singles = [one for one in plays if not one.episode]
    replies = endpoint.converse([one.conversation for one in singles], seed, label, **sampling)
    for one, reply in zip(singles, replies, strict=True):
        one.take(reply)
    if episodes := [one for one in plays if one.episode]:
        _play_out(endpoint, episodes, sampling, seed, label)
    return [one.trajectory() for one in plays]


def _play_out(
    endpoint: Endpoint,
    plays: Sequence["_Play"],
    sampling: Mapping[str, Any],
    seed: int,
    label: str | None,
) -> None:
    """In each round, the open episodes' turns are asked for together and then carried out."""
    waiting, live = iter(plays), list[_Play]()
    with progress(label, len(plays)) as advance:
        try:
            while live := [*live, *islice(waiting, MOST_OPEN - len(live))]:
                replies = endpoint.converse([one.conversation for one in live], seed, **sampling)
                goes_on = [one.take(reply) for one, reply in zip(live, replies, strict=True)]
                ended = [one for one, more in zip(live, goes_on, strict=True) if not more]
                _close(ended)
                live = [one for one, more in zip(live, goes_on, strict=True) if more]
                advance(len(ended))
        finally:
            _close(live)
    record_faults([one.episode for one in plays if one.episode])


def _close(plays: Sequence["_Play"]) -> None:
    for episode in filter(None, (one.episode for one in plays)):
        episode.session.close()


class _Play:
    """One attempt. It has an `episode` if its problem has an environment."""

    def __init__(self, problem: Problem, opening: Conversation, turn_tokens: int) -> None:
        self.problem, self.last = problem, Trajectory(Request(problem))
        self.episode = EpisodeState(self.last, turn_tokens) if problem.environment else None
        limit = self.episode.first_turn_tokens if self.episode else turn_tokens
        self.conversation = replace(opening, max_tokens=limit)

    def take(self, reply: Reply) -> bool:
        """Whether another turn follows this one."""
        text, episode = self._text_of(reply), self.episode
        ending = Ending.TRUNCATED if reply.truncated else Ending.STOPPED
        tokens = self.last.hosted_tokens + reply.tokens
        self.last = replace(self.last, text=text, ending=ending, hosted_tokens=tokens)
        if not episode or reply.truncated or (observation := episode.act(text)) is None:
            return False
        turn = self._turn(reply, episode.dialogue)
        self.conversation = replace(
            self.conversation, messages=[*self.conversation.messages, *turn]
        )
        return episode.has_room_after((reply.tokens or tokens_in(text)) + tokens_in(observation))

    def trajectory(self) -> Trajectory:
        return self.episode.end(self.last) if self.episode else self.last

    def _text_of(self, reply: Reply) -> str:
        """With its calls written out, as a solution holds them."""
        said = reply.text
        if reply.calls and read_calls(said, self.problem.tools):
            said = "".join(said.rpartition("</think>")[:2])  # or what it only spoke of would be run
        calls = [{"function": function} for function in reply.calls]
        return with_calls(said, calls).encode(errors="replace").decode()

    def _turn(self, reply: Reply, dialogue: Sequence[str]) -> list[Message]:
        """The last turn and what answered it, as they are sent back."""
        # An empty observation would otherwise be taken for the end.
        *messages, _ = episode_messages(self.problem, [*dialogue, ""])
        last = max(n for n, message in enumerate(messages) if message["role"] == "assistant")
        own, *answers = map(as_sent, messages[last:])
        if not reply.calls or len(reply.calls) != len(own.get("tool_calls", ())):
            return [own, *answers]
        # Some servers need their own ids back, or the reasoning and signatures beside the calls.
        written = json.loads(reply.message)
        for call, read, answer in zip(
            written["tool_calls"], own["tool_calls"], answers, strict=True
        ):
            call |= {"id": call.get("id") or read["id"], "type": "function"}
            call["function"] = read["function"]  # many refuse arguments that are not JSON
            answer["tool_call_id"] = call["id"]
        return [written, *answers]


def tokens_in(text: str) -> int:
    return -(-len(text.encode()) // BYTES_PER_TOKEN)
