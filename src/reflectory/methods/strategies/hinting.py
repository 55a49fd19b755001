"""Directional stimulus prompting, without its training (arXiv:2302.11520).

    z = the model's hint about the question           `Hinting.solve`
    y = the reader's reply, with z in view            `Hinting.solve`

The reader is another model, and y is the final reply. A hint that is cut off is not shown.
"""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import PrivateAttr

from reflectory.endpoints import Endpoint
from reflectory.engine.generation.sampler import LocalGenerator
from reflectory.engine.loading.pretrained import save_model
from reflectory.engine.loading.resources import Resources
from reflectory.methods.asking import BARE, LocalWriter, Writer, writer_of
from reflectory.methods.solver import Solver
from reflectory.methods.strategy import Preparation, Strategy
from reflectory.mining.writers import TextGenerator
from reflectory.settings import Settings
from reflectory.tasks.prompts import with_placeholders

READER = "reader"  # the folder of a local reader's copy, beside the model that writes the hints


class Hints(Settings):
    reader: TextGenerator
    """The frozen model that answers with the hint in view. From Python, it may be an endpoint."""
    hint_prompt: Annotated[str, with_placeholders("question")] = (
        "{question}\n\nDo not answer this. Write a hint of a few words for someone who will."
    )
    """The prompt that asks for a hint. It must contain `{question}`."""
    prompt: Annotated[str, with_placeholders("question", "hint")] = "{question}\n\nHint: {hint}"
    """The reader's prompt. It must contain `{question}` and `{hint}`."""


class Hinting(Hints, Strategy):
    """The model writes a hint, and another model answers with that in view."""

    paper: ClassVar[str] = "arXiv:2302.11520"

    name: str = "hinting"
    _read: Writer = PrivateAttr()

    @property
    def most_calls(self) -> int:
        return 2

    @property
    def needs_training_problems(self) -> bool:
        return False

    @property
    def answerer(self) -> str | Endpoint:
        return self.reader

    async def solve(self, solver: Solver) -> None:
        if not (hint := await solver.ask("hint", self.hint_prompt)).is_whole:
            solver.discard(hint)
        wording = self.prompt if hint.is_whole else BARE
        solver.keep(await solver.consult(self._read, "reply", wording, hint=hint.text))

    def prepared(self, given: Preparation) -> Self:
        return self._read_by(writer_of(self.reader, given.resources))

    def store(self, folder: Path, resources: Resources, seed: int = 0) -> None:
        super().store(folder, resources, seed)
        if isinstance(self.reader, str):
            save_model(resources.model(self.reader), folder / READER)

    def opened(self, folder: Path, resources: Resources) -> Self:
        if not isinstance(self.reader, str):
            return self._read_by(writer_of(self.reader, resources))
        return self._read_by(LocalWriter(LocalGenerator(resources.frozen(folder / READER, READER))))

    def _read_by(self, reader: Writer) -> Self:
        ready = self.model_copy()
        ready._read = reader
        return ready
