"""Every kind of entry that `mined` can hold."""

from typing import Annotated

from pydantic import Field

from reflectory.mining.evolved import Evolved
from reflectory.mining.golden_negatives import GoldenNegatives
from reflectory.mining.pairs import HintedPairs, Pairs
from reflectory.mining.pass_rates import PassRates
from reflectory.mining.patterns import Patterns
from reflectory.mining.refined_pairs import RefinedPairs
from reflectory.mining.regimes import Regimes
from reflectory.mining.repairs import Repairs
from reflectory.mining.skills import Skills
from reflectory.mining.steering import Steering
from reflectory.mining.transitions import Transitions

Miner = Annotated[
    GoldenNegatives
    | Skills
    | PassRates
    | Pairs
    | HintedPairs
    | RefinedPairs
    | Repairs
    | Patterns
    | Steering
    | Evolved
    | Transitions
    | Regimes,
    Field(discriminator="kind"),
]
