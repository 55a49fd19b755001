"""Every kind of entry that `traces` and `mined` can hold."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from reflectory.mining.golden_negatives import GoldenNegatives
from reflectory.mining.importing import ImportedTraces
from reflectory.mining.pairs import HintedPairs, Pairs
from reflectory.mining.pass_rates import PassRates
from reflectory.mining.patterns import Patterns
from reflectory.mining.repairs import Repairs
from reflectory.mining.skills import Skills
from reflectory.mining.steering import Steering
from reflectory.mining.traces import Trace


def _traces_of_their_kind(given: Any) -> Any:
    imported = isinstance(given, dict) and given.keys() & {"file", "hub"}
    return (ImportedTraces if imported else Trace).model_validate(given)


Traces = Annotated[Trace | ImportedTraces, BeforeValidator(_traces_of_their_kind)]
Miner = Annotated[
    GoldenNegatives | Skills | PassRates | Pairs | HintedPairs | Repairs | Patterns | Steering,
    Field(discriminator="kind"),
]
