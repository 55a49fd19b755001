"""Does a model's reasoning stay in one regime for long? After arXiv:2607.18532.

    stay = 1 / (1 - A_kk), the mean number of steps for which the regime k lasts

Regimes that are only the fit's own doing would last as long with each reply's steps shuffled.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from reflectory.engine.generation.episodes import generate
from reflectory.engine.trajectory import Request
from reflectory.errors import ReflectoryError
from reflectory.evaluation.audits.base import AIDED, Audit, AuditFinding, Auditing
from reflectory.mining.regimes import RegimeFitting, RegimeMap
from reflectory.seeding import random_stream

COMPARES = "Its steps in order and shuffled"


class RegimeStays(RegimeFitting, Audit):
    """The regimes of each model's reasoning, beside those of the same steps in a random order."""

    kind: Literal["regimes"]
    """The kind of audit."""
    benchmark: str | None = None
    """The benchmark whose problems are answered. By default, all are used."""
    problems: PositiveInt = 200
    """The most problems that each model answers. Of an arm, only the first run does."""

    def run(self, given: Auditing) -> list[AuditFinding]:
        asked = [p for p in given.test_problems(self.benchmark) if not p.environment]
        findings, requests = [], [*map(Request, asked[: self.problems])]
        for subject in given.subjects:
            if given.has_aids(subject.runs[0]):
                findings.append(AuditFinding(subject.name, COMPARES, AIDED))
                continue
            generator = given.generator(subject, subject.runs[0])
            made = generate(
                generator, requests, given.evaluation, self.seed, f"Auditing {subject.name}"
            )
            series = [own for t in made if len(own := self.at_step_ends(generator.model, t)) > 1]
            try:
                findings.append(self.finding(subject.name, series))
            except ReflectoryError as error:
                findings.append(AuditFinding(subject.name, COMPARES, f"Not audited. {error}"))
        return findings

    def finding(self, name: str, series: Sequence[Tensor]) -> AuditFinding:
        random = random_stream("shuffled steps", self.seed)
        uses, stays = self.fitted(series)
        by_chance = self.fitted([one[random.permutation(len(one))] for one in series])
        stay, shuffled = (
            1 / (share @ (1 / lasting)) for share, lasting in ((uses, stays), by_chance)
        )
        each = sorted(zip(uses, stays, strict=True), reverse=True)
        remark = "; ".join(f"{use:.0%} of the steps, for {lasts:.1f}" for use, lasts in each)
        result = f"A regime lasts {stay:.1f} steps, and {shuffled:.1f} when they are shuffled."
        return AuditFinding(name, COMPARES, result, remark=f"The regimes have {remark}.")

    def fitted(self, series: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """Each regime's share of the steps, and its mean stay."""
        found = RegimeMap(self, *self.fit(series), np.empty(0))
        uses = np.sum([*map(found.shares, series)], 0)
        return uses / uses.sum(), found.switching.stays
