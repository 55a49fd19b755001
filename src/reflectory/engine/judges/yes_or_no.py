"""A judge's verdict, read from its probabilities, since a small model seldom keeps to a format."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from reflectory.engine.chat.context_length import UNLIMITED
from reflectory.engine.chat.encoding import Chat
from reflectory.engine.chat.templates import ChatSettings, Template
from reflectory.engine.forward import ForwardInput
from reflectory.engine.model import LanguageModel
from reflectory.engine.model_input import ModelInput
from reflectory.engine.scorer import LocalScores
from reflectory.tasks.graders.local_models import Unread
from reflectory.tasks.problems import user_message

Spelling = tuple[int, ...]


def without_thinking(tokenizer: Any) -> ChatSettings:
    """A judge gets none of the recipe's chat settings, which are meant for the policy."""
    has_switch = "enable_thinking" in Template(tokenizer, ChatSettings()).variables()
    return ChatSettings(template_options={"enable_thinking": False} if has_switch else {})


def spellings_of(word: str, chat: Chat) -> list[Spelling]:
    """The ways to begin an answer with this word. None begins another, so their chances add up."""
    cases = word, word.capitalize(), word.upper()
    found = {tuple(chat.encode(space + case)) for case in cases for space in ("", " ")}
    # SentencePiece encodes a lone word as if a space came first, which misses the bare token.
    vocabulary = chat.tokenizer.get_vocab()
    found |= {(vocabulary[case],) for case in cases if case in vocabulary}
    known = {ids for ids in found if chat.tokenizer.unk_token_id not in ids}
    return sorted(ids for ids in known if not any(ids[:n] in known for n in range(1, len(ids))))


def up_to_the_answer(chat: Chat, question: str) -> ModelInput:
    """With any thinking block closed, or the next token would be the start of a thought."""
    return chat.encode_messages([user_message(question)], UNLIMITED).extended(chat.closing([]))


class YesOrNo:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.yes, self.no = (spellings_of(word, model.chat) for word in ("yes", "no"))
        every = [*self.yes, *self.no]
        self.ids = sorted({token for spelling in every for token in spelling})
        # What the model reads before a spelling's last token. For most tokenizers, it is nothing.
        self.stems = sorted({spelling[:-1] for spelling in every})

    def chances(self, questions: Sequence[str], budget: int) -> tuple[list[float | Unread], int]:
        """The chance of yes for each question, and how many tokens they came to."""
        model = self.model
        prompts = [up_to_the_answer(model.chat, question) for question in questions]
        room = model.max_length - max(map(len, self.stems))
        fitting = [prompt for prompt in prompts if len(prompt) <= room]
        inputs = [
            ForwardInput(prompt.extended(stem), [len(prompt) - 1 + n for n in range(len(stem) + 1)])
            for prompt in fitting
            for stem in self.stems
        ]
        wanted = [torch.tensor([self.ids] * len(one.logit_positions)) for one in inputs]
        found = iter(LocalScores.logprobs_of(model, inputs, wanted, 1.0, budget))
        chances = {p: self._chance({stem: next(found) for stem in self.stems}) for p in fitting}
        too_long = Unread(f"it does not fit in the {model.max_length:,} tokens of {model.name}")
        return [chances.get(prompt, too_long) for prompt in prompts], sum(map(len, fitting))

    def _chance(self, logprobs: dict[Spelling, torch.Tensor]) -> float | Unread:
        """`logprobs` has, for each stem, [its length + 1, self.ids]."""

        def of_one(spelling: Spelling) -> torch.Tensor:
            columns = [self.ids.index(token) for token in spelling]
            return logprobs[spelling[:-1]][range(len(spelling)), columns].double().sum()

        yes, no = (torch.stack([*map(of_one, word)]).logsumexp(0) for word in (self.yes, self.no))
        chance = float((yes - no).sigmoid())
        return Unread(f"{self.model.name} gave no finite chances") if math.isnan(chance) else chance
