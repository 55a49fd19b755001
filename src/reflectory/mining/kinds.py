"""Every kind of entry that `mined` can hold."""

from typing import Annotated

from pydantic import Field

from reflectory.mining.golden_negatives import GoldenNegatives
from reflectory.mining.skills import Skills

Miner = Annotated[GoldenNegatives | Skills, Field(discriminator="kind")]
