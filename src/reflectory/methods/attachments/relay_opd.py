"""Relay-OPD: the teacher takes over decoding where it would reconsider (arXiv:2607.26057).

    trigger = argmax q is in W, and none of p's top k is in W          `triggered`
    on a trigger, emit argmax q, and then sample a stretch from q      `Relay.generate`
    the rollout ends when the teacher's last stretch does              `Relay.generate`
    loss    = the host's loss on every token, as if p had sampled it   `RelayOpd.attach`

p is the student and q is the teacher, which decode side by side. W is the set of tokens that start
a reconsideration, such as "wait". A stretch is a run of tokens that the teacher writes.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.chat.alignment import prefilled_for
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.generation.decoders import remove_by_swap
from reflectory.engine.generation.episodes import encode_prompts
from reflectory.engine.generation.generator import Sampling
from reflectory.engine.generation.sampler import choose_tokens, decoding
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.engine.out_of_memory import shrinking_rows
from reflectory.engine.scorer import View
from reflectory.engine.spending import Size, decoding_flops, spend
from reflectory.engine.trajectory import Author, Ending, Request, Trajectory
from reflectory.engine.transfer import upload
from reflectory.engine.vocabulary import UNKNOWN
from reflectory.errors import ReflectoryError
from reflectory.methods.attachment import SAMPLED_OPD, Attachment
from reflectory.methods.base import Hook
from reflectory.seeding import random_stream
from reflectory.training.batch import Step
from reflectory.training.losses.distillation import TeacherOf
from reflectory.training.objective import Objective, Setup


class RelayOpd(Attachment):
    """In Relay-OPD, the teacher takes over where it would reconsider and the student would not."""

    paper: ClassVar[str] = "arXiv:2607.26057"
    steers_decoding: ClassVar[bool] = True
    usual_host: ClassVar[dict[str, Any]] = SAMPLED_OPD | {"rollouts": 1}
    needs: ClassVar[tuple[Hook, ...]] = (Hook.TEACHER, Hook.UNFINISHED)
    removes: ClassVar[tuple[Hook, ...]] = (Hook.GRADES,)
    plays_episodes: ClassVar[bool] = False

    name: str = "relay_opd"
    words: tuple[str, ...] = ("wait", "but", "hmm", "actually", "however")
    """The words that start a reconsideration. Each counts in any letter case in which it is a
    single token."""
    trigger_top_k: PositiveInt = 5
    """The teacher takes over only if none of this many of the student's likeliest tokens is one of
    the `words`."""
    stretches: PositiveInt = 2
    """The number of times that the teacher may take over. The rollout ends when it has done so for
    the last time."""
    paragraphs: NonNegativeInt = 3
    """The most paragraphs that the teacher writes each time it takes over."""
    stretch_tokens: NonNegativeInt = 256
    """The most tokens that the teacher writes after its first one, each time it takes over."""

    def attach(self, host: Objective, setup: Setup) -> Objective:
        if not self.words:
            return host
        if not (trigger_tokens := setup.policy.chat.single_tokens(self.words)):
            raise ReflectoryError("relay_opd: none of its `words` is a single token of this model.")
        assert host.teacher_of
        return replace(host, generate=Relay(self, trigger_tokens, host.teacher_of).generate)


def triggered(student: Tensor, teacher: Tensor, trigger_tokens: Collection[int], k: int) -> Tensor:
    """[rows, vocabulary] logits -> [rows]: whether the teacher takes over at this token."""
    wanted = upload([*trigger_tokens], student.device, torch.long)
    top = student.topk(min(k, student.shape[-1])).indices
    is_in_top = (top[..., None] == wanted).flatten(1).any(-1)
    return (teacher.argmax(-1, keepdim=True) == wanted).any(-1) & ~is_in_top


def _prompts_for(
    view: View, requests: list[Request], student: LanguageModel, sampling: Sampling
) -> list[ModelInput]:
    teacher = view.model
    room, prefilled = teacher.max_length - sampling.max_new_tokens, prefilled_for(student, teacher)
    return [
        teacher.chat.encode_messages(
            own.messages_for(view.reader), room, tools=own.problem.tools, prefilled=prefilled
        )
        for own in requests
    ]


@dataclass
class _Row:
    """One rollout while it is being decoded."""

    written: Trajectory
    stream: np.random.Generator
    stretches: int = 0
    # What the teacher has left of its stretch. It has none while either is 0.
    tokens_left: int = 0
    paragraphs_left: int = 0

    @property
    def in_stretch(self) -> bool:
        return self.tokens_left > 0 and self.paragraphs_left > 0


@dataclass(frozen=True)
class Relay:
    """Decodes with the student and its teacher side by side."""

    settings: RelayOpd
    trigger_tokens: frozenset[int]
    teacher_of: TeacherOf

    def generate(self, step: Step, requests: list[Request], seed: int) -> list[Trajectory]:
        """Every token gets the student's log-probability, whichever model wrote it."""
        student, sampling = step.policy, step.training.sampling
        teachers = [self.teacher_of(request.problem) for request in requests]
        starts = encode_prompts(student, requests, sampling.max_new_tokens)
        on_this_rank = distributed.rank_range(len(requests))
        written: dict[int, Trajectory] = {}

        def decode(teacher: View, slots: int) -> None:
            """A batch that runs out of memory starts over, with the same draws."""
            waiting = [n for n in on_this_rank if teachers[n] == teacher and n not in written]
            for first in range(0, len(waiting), slots):
                chosen = waiting[first : first + slots]
                rows = {n: _Row(starts[n], random_stream(seed, n)) for n in chosen}
                self._decode(student, teacher, list(rows.values()), sampling)
                written.update({n: row.written for n, row in rows.items()})

        longest = max((len(start.tokens) for start in starts), default=0) + sampling.max_new_tokens
        for teacher, count in Counter(teachers[n] for n in on_this_rank).items():
            slots = min(count, sampling.batch_rows)
            shrinking_rows(student, slots, longest, partial(decode, teacher))
        replies = list(chain(*distributed.all_gather_object([written[n] for n in on_this_rank])))
        lengths = [len(reply.trained_positions) for reply in replies]
        prompts, tokens = [start.model_input for start in starts], sum(lengths)
        spend("sampled", tokens, decoding_flops(Size.of(student), prompts, lengths, tokens))
        for view in dict.fromkeys(teachers):
            rows = [row for row, teacher in enumerate(teachers) if teacher == view]
            prompts = _prompts_for(view, [requests[row] for row in rows], student, sampling)
            own = [lengths[row] for row in rows]
            spend("scored", sum(own), decoding_flops(Size.of(view.model), prompts, own, sum(own)))
        step.log("relayed", *(Author.DEMONSTRATION in reply.authors for reply in replies))
        return replies

    def _decode(
        self, student: LanguageModel, view: View, live: list[_Row], sampling: Sampling
    ) -> None:
        teacher, limit = view.model, sampling.max_new_tokens
        prompts = [row.written.model_input for row in live]
        requests = [row.written.request for row in live]
        teacher_prompts = _prompts_for(view, requests, student, sampling)
        token_map = teacher.token_map(student)
        to_teacher = token_map.to_teacher if token_map else range(student.chat.vocabulary_size)
        with (
            decoding(student, prompts, len(live), limit, student.activation_cache) as student_cache,
            decoding(teacher, teacher_prompts, len(live), limit) as teacher_cache,
        ):
            student_logits, teacher_logits = (
                student_cache.admit(prompts),
                teacher_cache.admit(teacher_prompts),
            )
            while live:
                teacher_logits = teacher_logits.to(student_logits.device)
                if token_map:
                    teacher_logits = token_map.to_student(teacher_logits)
                self._write_token(student.chat, live, student_logits, teacher_logits, sampling)
                for slot, row in reversed(list(enumerate(live))):
                    can_go_on = to_teacher[row.written.tokens[-1]] != UNKNOWN
                    if self._ends(row, student.chat, limit, can_go_on):
                        student_cache.remove(slot)
                        teacher_cache.remove(slot)
                        remove_by_swap(live, slot)
                if last := [row.written.tokens[-1] for row in live]:
                    student_logits = student_cache.advance(last)
                    teacher_logits = teacher_cache.advance([to_teacher[token] for token in last])

    def _write_token(
        self, chat: Chat, live: list[_Row], student: Tensor, teacher: Tensor, sampling: Sampling
    ) -> None:
        """Add one token to each live row, from both models' [rows, vocabulary] logits."""
        settings = self.settings
        in_stretch = upload([row.in_stretch for row in live], student.device)
        takes_over = triggered(student, teacher, self.trigger_tokens, settings.trigger_top_k)
        takes_over &= ~in_stretch
        logits = torch.where(in_stretch[:, None], teacher, student)
        sampled, _ = choose_tokens(logits, [row.stream.random() for row in live], sampling)
        tokens = torch.where(takes_over, teacher.argmax(-1), upload(sampled, student.device))
        logprobs = (student / sampling.temperature).log_softmax(-1).gather(-1, tokens[:, None])
        found = torch.stack([tokens.float(), logprobs[:, 0], takes_over.float()], dim=1).tolist()
        for row, (number, logprob, is_first) in zip(live, found, strict=True):
            token = int(number)
            author = Author.DEMONSTRATION if is_first or row.in_stretch else Author.POLICY
            row.written = row.written.extended([token], author, [logprob])
            if is_first:
                row.stretches += 1
                row.tokens_left, row.paragraphs_left = settings.stretch_tokens, settings.paragraphs
            elif row.in_stretch:
                row.tokens_left -= 1
                row.paragraphs_left -= "\n\n" in chat.decode([token])

    def _ends(self, row: _Row, chat: Chat, limit: int, can_go_on: bool) -> bool:
        reply = row.written.reply
        if reply[-1] in chat.stop_ids:
            ending = Ending.STOPPED
        elif len(reply) == limit:
            ending = Ending.TRUNCATED
        elif not can_go_on or (row.stretches == self.settings.stretches and not row.in_stretch):
            ending = Ending.PAUSED
        else:
            return False
        row.written = replace(row.written, ending=ending, text=chat.text_of_reply(reply))
        return True
