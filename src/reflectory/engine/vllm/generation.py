"""Generating on a server: one request for each turn of each reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import nan
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue

from reflectory.engine import distributed
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.generation.generator import (
    Completion,
    DecodingHook,
    Sampling,
    TurnHandler,
    spend_on,
)
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput, Tokens
from reflectory.engine.spending import Size
from reflectory.engine.trajectory import Ending
from reflectory.engine.vllm.client import CONCURRENCY
from reflectory.engine.vllm.server import Server, Weights
from reflectory.engine.vllm.transfer import Direct, export
from reflectory.errors import ReflectoryError
from reflectory.progress import progress
from reflectory.seeding import derive_seed


@dataclass
class ServedGenerator:
    server: Server
    chat: Chat
    max_length: int
    size: Size
    exchange: Path | None = None  # the folder through which a policy's weights reach the server
    direct: Direct | None = None  # unless they take this way
    _unsent: LanguageModel | None = None

    def sync_weights(self, policy: LanguageModel) -> None:
        """They are sent when they are next needed, so a step that samples nothing sends none."""
        self._unsent = policy

    def generate(
        self,
        prompts: Sequence[ModelInput],
        sampling: Sampling,
        seed: int,
        *,
        label: str | None = None,
        turn_handler: TurnHandler | None = None,
        hook: DecodingHook | None = None,
    ) -> list[Completion]:
        """The processes of a run divide the prompts, and each gets all the completions."""
        if hook:
            raise ReflectoryError(
                "This method takes part in decoding, which a server does not allow. "
                "Use `backend: local`."
            )
        own = {index: prompts[index] for index in distributed.rank_range(len(prompts))}
        work = partial(self.complete, own, sampling, seed, label, turn_handler)
        with self.server.awake():
            self._bring_up_to_date()
            completions = list(chain(*distributed.run_on_every_rank(work)))
        spend_on(self.size, prompts, completions)
        return completions

    def complete(
        self,
        prompts: dict[int, ModelInput],
        sampling: Sampling,
        seed: int,
        label: str | None = None,
        turn_handler: TurnHandler | None = None,
        first_row: int = 0,  # what the prompts' indices count from, for their seeds
    ) -> list[Completion]:
        """With the weights that the server has, and without the other processes.

        Threads only wait for the server. Environments are played here, one turn at a time.
        """
        completions = {index: Completion() for index in prompts}
        turns: SimpleQueue[tuple[int, Completion] | BaseException] = SimpleQueue()

        def write(index: int, so_far: ModelInput) -> tuple[int, Completion]:
            return index, self._turn(so_far, sampling, derive_seed(seed, first_row + index))

        def ask(index: int) -> None:
            so_far = prompts[index].extended(completions[index].tokens)
            pool.apply_async(write, (index, so_far), callback=turns.put, error_callback=turns.put)

        # Unlike an executor's threads, this pool's do not hold up the exit after Ctrl-C.
        pool, unfinished = ThreadPool(min(CONCURRENCY, len(prompts) or 1)), len(prompts)
        with pool, progress(label, len(prompts)) as advance:
            for index in prompts:
                ask(index)
            while unfinished:
                if isinstance(written := turns.get(), BaseException):
                    raise written
                (index, turn), own = written, completions[written[0]]
                observation: Tokens = ()
                if turn_handler and turn.ending is Ending.STOPPED:
                    observation = turn_handler.observe(index, turn.tokens)
                own.tokens += [*turn.tokens, *observation]
                own.logprobs += [*turn.logprobs, *[nan] * len(observation)]
                if observation:
                    ask(index)
                else:
                    own.ending, unfinished = turn.ending, unfinished - 1
                    advance(1)
        return list(completions.values())

    def _turn(self, prompt: ModelInput, sampling: Sampling, seed: int) -> Completion:
        """A server that the user started may draw from a head's padding. That is drawn again."""
        turn, padding = Completion(), list[int]()
        placeholder = self.chat.images and self.chat.images.placeholder_id
        while True:
            [choice] = self.server.generate(
                (*prompt.ids, *turn.tokens),
                self.chat.images,
                max_tokens=sampling.max_new_tokens - len(turn.tokens),
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                seed=derive_seed(seed, len(prompt), len(padding)),
                stop_token_ids=self.chat.stop_ids,
                logit_bias=dict.fromkeys(padding, -100) or None,
                logprobs=0,
            )["choices"]
            for drawn in choice["logprobs"]["content"]:
                if (
                    drawn["token_id"] >= self.chat.vocabulary_size
                    or drawn["token_id"] == placeholder
                ):
                    padding.append(drawn["token_id"])
                    break
                turn.tokens.append(drawn["token_id"])
                turn.logprobs.append(drawn["logprob"])
            else:
                return self._ended(turn, len(prompt), sampling.max_new_tokens)

    def _ended(self, turn: Completion, prompt_length: int, limit: int) -> Completion:
        if turn.tokens[-1] in self.chat.stop_ids:
            turn.ending = Ending.STOPPED
        elif len(turn.tokens) < limit:  # counting it as cut off would lower the score in silence
            raise ReflectoryError(
                f"{self.server.client.title} has room for only {prompt_length + len(turn.tokens):,}"
                f" tokens in a sequence, and {prompt_length + limit:,} are needed. Give it more "
                "memory or a larger --max-model-len, or lower max_new_tokens."
            )
        return turn

    def _bring_up_to_date(self) -> None:
        if not (policy := self._unsent):
            self.server.hold_own_model()
        elif self.direct:
            self.server.hold(Weights(sender=partial(self.direct.send, policy)))
        else:
            self._send_through_a_folder(policy)
        self._unsent = None

    def _send_through_a_folder(self, policy: LanguageModel) -> None:
        assert self.exchange, "a frozen model's generator takes no weights"
        server, earlier = self.server, self.server.weights
        if not earlier and not server.takes_weights():
            raise ReflectoryError(
                f"{server.client.title} takes no new weights, so nothing can be trained with it. "
                "Start it with VLLM_SERVER_DEV_MODE=1."
            )
        # Two folders take turns, since a restart while one is written needs the other.
        in_use = earlier and (earlier.adapter or earlier.folder)
        folder = self.exchange / ("b" if in_use == self.exchange / "a" else "a")
        distributed.once_per_machine(lambda: export(policy, folder))
        base = server.folder if server.is_given else None
        server.hold(Weights(base, folder) if policy.adapter else Weights(folder))
