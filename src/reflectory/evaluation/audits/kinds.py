"""Every kind of entry that `audits` can hold."""

from typing import Annotated

from pydantic import Field

from reflectory.evaluation.audits.contrastive import Contrastive
from reflectory.evaluation.audits.matched_pairs import MatchedPairs
from reflectory.evaluation.audits.regimes import RegimeStays
from reflectory.evaluation.audits.tool_use import ToolUse

AnyAudit = Annotated[
    Contrastive | MatchedPairs | RegimeStays | ToolUse, Field(discriminator="kind")
]
