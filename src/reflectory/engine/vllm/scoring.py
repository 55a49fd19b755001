"""Scoring a student's tokens on a server, which tells only of the tokens that it is asked about.

Those answers are laid out as whole distributions in which all other tokens share the rest of the
probability evenly. So they are exact on the tokens asked about, and on the mass outside them.
"""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool

import numpy as np
import torch
from torch import Tensor

from reflectory.engine import distributed
from reflectory.engine.forward import ForwardInput
from reflectory.engine.model import LanguageModel
from reflectory.engine.scorer import AlignedScores, Detail, Distribution, View
from reflectory.engine.trajectory import Trajectory
from reflectory.engine.vllm.server import Server
from reflectory.engine.vocabulary import IMPOSSIBLE, UNKNOWN
from reflectory.errors import ReflectoryError

CONCURRENCY = 32  # each request is a whole reply to read, so a few keep a server busy
LEAST_REST = 1e-7  # float32 cannot tell a smaller remainder from none
ONLY_AT_ONE = "a served teacher scores only at temperature 1"


@dataclass(frozen=True)
class ServedScorer:
    server: Server
    detail = Detail.TOP_K

    def __call__(
        self,
        view: View,
        trajectories: Sequence[Trajectory],
        student: LanguageModel,
        temperature: float,
        micro_batch_tokens: int,
    ) -> "ServedScores":
        _require_one(temperature)
        return ServedScores(view, trajectories, student, micro_batch_tokens, self.server)

    def logprobs_of(
        self,
        model: LanguageModel,
        inputs: Sequence[ForwardInput],
        wanted: Sequence[Tensor],
        temperature: float,
        micro_batch_tokens: int,
    ) -> list[Tensor]:
        _require_one(temperature)
        answers = _ask_each(self.server, model, 0, inputs, wanted)
        return [logprobs.clamp(min=IMPOSSIBLE) for _, logprobs in answers]


class ServedScores(AlignedScores):
    def __init__(
        self,
        view: View,
        trajectories: Sequence[Trajectory],
        student: LanguageModel,
        micro_batch_tokens: int,
        server: Server,
    ) -> None:
        super().__init__(view, trajectories, student, 1, micro_batch_tokens)
        self._server = server

    @cached_property
    def sampled(self) -> Tensor:
        at = self.near_top(0)
        return self.share.map(lambda positions: [at(positions).sampled], self.vocabulary_size)[0]

    def near_top(
        self, k: int, candidates: Callable[[], Tensor] | None = None
    ) -> Callable[[Tensor], Distribution]:
        # Some of the view's likeliest tokens may be among those that the student lacks.
        k = min(k and k + len(self._unshared), self.view.model.chat.vocabulary_size)
        wanted = self.tokens[:, None]  # [positions, tokens to ask about]
        if candidates:
            wanted = torch.cat([wanted, candidates()], dim=-1)
        wanted = self._in_views_ids(wanted[self.share.positions].cpu())
        pieces = wanted.split([len(one.logit_positions) for one in self._inputs])
        answers = _ask_each(self._server, self.view.model, k, self._inputs, pieces)
        # Each is [this share's positions, tokens asked about + k].
        nothing = wanted.new_empty(0, wanted.shape[1] + k)
        ids = torch.cat([nothing, *(ids for ids, _ in answers)]).to(self.tokens.device)
        logprobs = torch.cat([nothing.float(), *(found for _, found in answers)]).to(ids.device)
        size = self.view.model.chat.vocabulary_size
        return partial(self._distribution, lambda at: _spread(ids[at], logprobs[at], size))

    @cached_property
    def _unshared(self) -> list[int]:
        """The view's tokens that the student's distribution drops, or merges into its stop."""
        if not self._token_map:
            return []
        every = range(self.view.model.chat.vocabulary_size)
        return sorted({*every} - {*self._token_map.to_teacher})

    def _in_views_ids(self, wanted: Tensor) -> Tensor:
        """With the ids that it takes to renormalise over the student's vocabulary."""
        if not self._token_map:
            return wanted
        extra = torch.tensor([*self._unshared, *self.view.model.chat.stop_ids])
        mapped = torch.tensor(self._token_map.to_teacher)[wanted]
        return torch.cat([mapped, extra.expand(len(wanted), -1)], dim=-1)


def _require_one(temperature: float) -> None:
    if temperature != 1:
        raise ReflectoryError(f"`temperature` is {temperature:g}, but {ONLY_AT_ONE}.")


def _ask_each(
    server: Server,
    model: LanguageModel,
    k: int,
    inputs: Sequence[ForwardInput],
    wanted: Sequence[Tensor],
) -> list[tuple[Tensor, Tensor]]:
    answers: list[tuple[Tensor, Tensor]] = []

    def ask() -> None:
        with ThreadPool(CONCURRENCY) as pool:
            asked = zip(inputs, wanted, strict=False)
            answers.extend(pool.starmap(partial(_ask, server, model, k), asked, chunksize=1))

    with server.awake():
        server.hold_own_model()
        distributed.run_on_every_rank(ask)
    return answers


def _ask(
    server: Server, model: LanguageModel, k: int, read: ForwardInput, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    """Ids and log-probabilities, each [positions, wanted + k]. A gap has the id UNKNOWN."""
    if read.is_dummy or not read.logit_positions:
        shape = len(wanted), wanted.shape[1] + k
        return torch.full(shape, UNKNOWN), torch.zeros(shape)
    first, last = read.logit_positions[0], read.logit_positions[-1]
    # Positions share a row of the view's where it lacks a token that the student wrote.
    rows: list[list[int]] = [[] for _ in range(first, last + 1)]
    starts = []
    for position, ids in zip(read.logit_positions, wanted.tolist(), strict=True):
        starts.append(len(rows[position - first]))
        rows[position - first] += ids
    answer = server.generate(
        (*read.input.ids[: last + 1], 0),  # vLLM scores nothing after a prompt's last token
        model.chat.images,
        max_tokens=1,
        temperature=0,
        prompt_logprob_start=first,
        prompt_logprob_token_ids=rows,
        prompt_logprobs=k or None,
        skip_reading_prefix_cache=False,
    )
    table = np.load(io.BytesIO(base64.b64decode(answer["prompt_token_id_logprobs"])))
    row_of = torch.tensor(read.logit_positions)[:, None] - first
    columns = torch.tensor(starts)[:, None] + torch.arange(wanted.shape[1])
    found = torch.from_numpy(table).float()[row_of, columns]
    if not k:
        return wanted, found
    tops = [
        sorted(((e["logprob"], int(id)) for id, e in answer["prompt_logprobs"][p + 1].items()))
        for p in read.logit_positions
    ]
    top_ids = torch.tensor([[id for _, id in top[-k:]] for top in tops])
    top_logprobs = torch.tensor([[logprob for logprob, _ in top[-k:]] for top in tops])
    return torch.cat([wanted, top_ids], dim=-1), torch.cat([found, top_logprobs], dim=-1)


def _spread(ids: Tensor, logprobs: Tensor, size: int) -> Tensor:
    """[positions, size] log-probabilities, from those of a few ids at each position."""
    ids = ids.where((ids != UNKNOWN) & (ids < size), size)  # a spare column takes the others
    whole = logprobs.new_full((len(ids), size + 1), torch.nan)
    whole = whole.scatter_(-1, ids, logprobs.clamp(min=IMPOSSIBLE))[:, :size]
    is_unasked = whole.isnan()
    rest = (1 - whole.exp().nansum(-1, keepdim=True)).clamp(min=LEAST_REST)
    return torch.where(is_unasked, (rest / is_unasked.sum(-1, keepdim=True)).log(), whole)
