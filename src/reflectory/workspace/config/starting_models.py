"""An entry of `models`: where it comes from, and its warm start."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from reflectory.engine.loading.new_tokenizers import word_tokenizer
from reflectory.engine.loading.sources import ModelSource
from reflectory.tasks.problems import Problem
from reflectory.tasks.synthetic.chain_corpus import ChainCorpus
from reflectory.tasks.synthetic.cipher_corpus import CipherCorpus
from reflectory.tasks.synthetic.crafting_corpus import CraftingCorpus
from reflectory.tasks.synthetic.rethinking_corpus import RethinkingCorpus
from reflectory.tasks.synthetic.reviewing_corpus import ReviewingCorpus
from reflectory.tasks.synthetic.tutoring_corpus import TutoringCorpus
from reflectory.training.settings import Training, with_default_rate

MAX_EXAMPLES = 200_000  # that a corpus generates. A longer warm start repeats them.

Corpus = Annotated[
    ChainCorpus
    | CipherCorpus
    | CraftingCorpus
    | TutoringCorpus
    | RethinkingCorpus
    | ReviewingCorpus,
    Field(discriminator="task"),
]

WarmStart = Annotated[Training, AfterValidator(lambda given: with_default_rate(given, True))]


class StartingModel(ModelSource):
    """Set exactly one of `hub`, `folder` and `config`. Code that ships with a model never runs."""

    warm_start: WarmStart | None = None
    """Settings for supervised fine-tuning on the training problems' solutions, which is done once,
    before any other stage uses the model."""
    corpus: Corpus | None = None
    """A built-in generator of examples, which the warm start then trains on in place of the
    training problems. It is for the lab's small models, which are made from `config`."""
    space_tokens: bool = False
    """If true, the tokenizer of a model with a `corpus` has a token for each space as well as for
    each word. It gives the lab a second tokenizer."""

    @model_validator(mode="after")
    def _can_use_its_corpus(self) -> Self:
        if self.corpus and not (self.config and self.warm_start):
            raise ValueError("a `corpus` is for the `warm_start` of a model made from `config`")
        if self.corpus and self.warm_start and not self.warm_start.steps:
            raise ValueError("a `corpus` has no fixed size, so its `warm_start` needs `steps`")
        if self.corpus and "vocabulary" in self.model_fields_set:
            raise ValueError("a `corpus` brings its own words, so `vocabulary` has no effect")
        if not self.corpus:
            self.refuse_unused("without a `corpus`", "space_tokens")
        return self

    def lessons(self, problems: list[Problem]) -> list[Problem]:
        """What the warm start imitates."""
        if not (self.corpus and self.warm_start):
            return problems
        count = self.warm_start.steps * self.warm_start.prompts_per_step
        return self.corpus.examples(min(count, MAX_EXAMPLES), self.seed)

    def new_tokenizer(self, problems: Sequence[Problem]) -> Any:
        if self.corpus:
            return word_tokenizer(self.corpus.words, self.space_tokens)
        return super().new_tokenizer(problems)

    @property
    def new_tokenizer_kind(self) -> object:
        return (self.corpus.words, self.space_tokens) if self.corpus else super().new_tokenizer_kind
