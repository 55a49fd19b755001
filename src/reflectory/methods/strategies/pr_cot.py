"""PR-CoT: reflection on a chain of thought from several angles (arXiv:2601.07780).

    c = a critique of the draft from each of four angles  `SelfRefine.critiques`
    y = one rewrite, with all four in view                `SelfRefine.solve`

The angles are logic, completeness, bias and other solutions. No critique sees another.
"""

from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from reflectory.methods.strategies.self_refine import SelfRefine


class PrCot(SelfRefine):
    """PR-CoT criticises a draft from four fixed angles, and rewrites it once."""

    paper: ClassVar[str] = "arXiv:2601.07780"

    name: str = "pr_cot"
    rounds: PositiveInt = 1
    angles: tuple[str, ...] = (
        "Does each step of this reply follow from those before it?",
        "Does this reply leave out anything that the request gives or asks for?",
        "Does this reply rest on a bias, or could it do harm?",
        "Is there another way to the answer, and does it lead to the same one?",
    )
    stop: Annotated[str, Field(pattern=r"\w")] | None = None
