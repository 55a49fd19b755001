from typing import Annotated, ClassVar

from reflectory.methods.repair.dpo import Dpo
from reflectory.settings import Names


class Rpo(Dpo):
    """Prefer what the model wrote with a critic's hint to the failure that the hint was about."""

    paper: ClassVar[str] = "arXiv:2512.13240"

    name: str = "rpo"
    pairs: Annotated[str, Names("hinted_pairs")]
    """Mined `hinted_pairs`."""
