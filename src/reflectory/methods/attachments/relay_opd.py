"""Decoding in step with a teacher, which takes over where it would think again."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.retelling import prefilled_for
from reflectory.engine.generation.decoders import decoding, remove_by_swap
from reflectory.engine.generation.episodes import encode_prompts
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import choose_tokens
from reflectory.engine.model import TOKENS_SPENT, LanguageModel
from reflectory.engine.scorer import View
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.engine.vocabulary import UNKNOWN
from reflectory.errors import ReflectoryError
from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.seeding import random_stream
from reflectory.training.batch import Step
from reflectory.training.objective import Objective, Setup


def triggered(student: Tensor, teacher: Tensor, rethinking: Collection[int], k: int) -> Tensor:
    """[rows, vocabulary] logits -> [rows]: the teacher's best token rethinks, and no top k does."""
    wanted = torch.tensor([*rethinking], dtype=torch.long, device=student.device)
    top = student.topk(min(k, student.shape[-1])).indices
    return torch.isin(teacher.argmax(-1), wanted) & ~torch.isin(top, wanted).any(-1)


@dataclass
class _Row:
    written: Trajectory
    stream: np.random.Generator
    stretches: int = 0
    # What the teacher has left of its stretch. It has none while either is 0.
    tokens_left: int = 0
    paragraphs_left: int = 0

    @property
    def is_teachers(self) -> bool:
        return self.tokens_left > 0 and self.paragraphs_left > 0


@dataclass(frozen=True)
class Relay:
    rethinking: frozenset[int]
    top_k: int
    stretches: int
    paragraphs: int
    stretch_tokens: int

    def generate(
        self,
        student: LanguageModel,
        teachers: Sequence[View],
        requests: Sequence[Request],
        sampling: Sampling,
        seed: int,
    ) -> list[Trajectory]:
        """Each request has its own teacher. Every token has the student's log-probability."""
        starts, own = (
            encode_prompts(student, requests, sampling.max_new_tokens),
            distributed.rank_range(len(requests)),
        )
        rows = {n: _Row(starts[n], random_stream(seed, n)) for n in own}
        for teacher in dict.fromkeys(teachers):
            taught = [row for n, row in rows.items() if teachers[n] == teacher]
            for first in range(0, len(taught), sampling.batch_rows):
                self._decode(
                    student, teacher, taught[first : first + sampling.batch_rows], sampling
                )
        written = [row.written for row in rows.values()]
        made = list(chain(*distributed.all_gather_object(written)))
        tokens = sum(len(t.trained_positions) for t in made)
        TOKENS_SPENT.update(sampled=tokens, scored=tokens)
        return made

    def _decode(
        self, student: LanguageModel, view: View, live: list[_Row], sampling: Sampling
    ) -> None:
        teacher, limit = view.model, sampling.max_new_tokens
        ours, room = [row.written.tokens for row in live], teacher.max_length - limit
        messages = [row.written.request.message_for(view.reader) for row in live]
        prefilled = prefilled_for(student, teacher)
        theirs = [teacher.chat.prompt(message, room, prefilled=prefilled) for message in messages]
        token_map = teacher.token_map(student)
        to_teacher = token_map.to_teacher if token_map else range(student.chat.vocabulary_size)
        with (
            decoding(student, ours, len(live), limit, student.activation_cache) as writer,
            decoding(teacher, theirs, len(live), limit, None) as watcher,
        ):
            own, other = writer.admit(ours), watcher.admit(theirs)
            while live:
                other = other.to(own.device)
                other = token_map.to_student(other) if token_map else other
                self._write_token(student.chat, live, own, other, sampling)
                for slot, row in reversed(list(enumerate(live))):
                    can_go_on = to_teacher[row.written.tokens[-1]] != UNKNOWN
                    if self._ends(row, student.chat, limit, can_go_on):
                        writer.remove(slot)
                        watcher.remove(slot)
                        remove_by_swap(live, slot)
                if last := [row.written.tokens[-1] for row in live]:
                    own = writer.advance(last)
                    other = watcher.advance([to_teacher[token] for token in last])

    def _write_token(
        self, chat: Chat, live: list[_Row], own: Tensor, other: Tensor, sampling: Sampling
    ) -> None:
        holds = own.new_tensor([row.is_teachers for row in live], dtype=torch.bool)
        takes_over = triggered(own, other, self.rethinking, self.top_k) & ~holds
        draws = [row.stream.random() for row in live]
        drawn, _ = choose_tokens(torch.where(holds[:, None], other, own), draws, sampling)
        tokens = torch.where(takes_over, other.argmax(-1), own.new_tensor(drawn, dtype=torch.long))
        logprobs = (own / sampling.temperature).log_softmax(-1).gather(-1, tokens[:, None])
        found = tokens.tolist(), logprobs.tolist(), takes_over.tolist()
        for row, token, logprob, is_first in zip(live, *found, strict=True):
            author = Author.DEMONSTRATION if is_first or row.is_teachers else Author.POLICY
            row.written = row.written.extended([token], author, logprob)
            if is_first:
                row.stretches += 1
                row.tokens_left, row.paragraphs_left = self.stretch_tokens, self.paragraphs
            elif row.is_teachers:
                row.tokens_left -= 1
                row.paragraphs_left -= "\n\n" in chat.decode([token])

    def _ends(self, row: _Row, chat: Chat, limit: int, can_go_on: bool) -> bool:
        reply = row.written.reply
        if reply[-1] in chat.stop_ids:
            ending = Ending.STOPPED
        elif len(reply) == limit:
            ending = Ending.TRUNCATED
        elif not can_go_on or (row.stretches == self.stretches and not row.is_teachers):
            ending = Ending.PAUSED
        else:
            return False
        row.written = replace(row.written, ending=ending, text=chat.text_of_reply(reply))
        return True


class RelayOpd(Attachment):
    """The teacher takes the pen where it would think again and the student would not."""

    paper: ClassVar[str] = "arXiv:2607.26057"
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD | {"rollouts": 1}
    needs: ClassVar[tuple[Hook, ...]] = (Hook.TEACHER, Hook.UNFINISHED)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.GRADES,)
    plays_episodes: ClassVar[bool] = False

    name: str = "relay_opd"
    words: tuple[str, ...] = ("wait", "but", "hmm", "actually", "however")
    """Those that open a rethink, in any case, where that is one token."""
    trigger_top_k: PositiveInt = 5
    """The teacher takes over only if none of the student's top so many opens one."""
    stretches: PositiveInt = 2
    """The rollout ends when the teacher has had so many."""
    paragraphs: NonNegativeInt = 3
    """The most in a stretch."""
    stretch_tokens: NonNegativeInt = 256
    """The most in a stretch, after its first."""

    def attach(self, host: Objective, setup: Setup) -> Objective:
        rethinking = setup.policy.chat.single_tokens(self.words)
        if self.words and not rethinking:
            raise ReflectoryError("relay_opd: none of its `words` is a single token of this model.")
        limits = self.stretches, self.paragraphs, self.stretch_tokens
        relay = Relay(rethinking, self.trigger_top_k, *limits)

        def sample(step: Step, requests: list[Request], seed: int) -> list[Trajectory]:
            assert host.teacher_of
            teachers = [host.teacher_of(request.problem) for request in requests]
            made = relay.generate(step.policy, teachers, requests, step.training.sampling, seed)
            step.log("relayed", *(Author.DEMONSTRATION in t.authors for t in made))
            return made

        return replace(host, generate=sample) if rethinking else host
