"""Sorting preference pairs by which of their replies follow some rules, for `realign`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.mining.pairs import Feedback, with_solution
from reflectory.mining.verdicts import REPLY, JudgeModel, about
from reflectory.progress import note
from reflectory.seeding import derive_seed

RULES_PROMPT = "These are the rules:\n{rules}\n\n" + REPLY + "Does the reply follow every rule?"


@dataclass(frozen=True)
class Triaged(Feedback):
    number: int = 0  # among the old pairs
    winner_complies: float | None = None  # how sure the judge is of that, if it could be read
    loser_complies: float | None = None

    @property
    def case(self) -> Literal["retain", "invert", "suppress", "unread"]:
        if self.winner_complies is None or self.loser_complies is None:
            return "unread"
        if self.winner_complies > 0.5:
            return "retain"
        return "invert" if self.loser_complies > 0.5 else "suppress"

    @property
    def is_in_conflict(self) -> bool:
        return self.case in ("invert", "suppress")

    @property
    def winners_lead(self) -> float:
        verdicts = self.winner_complies or 0, self.loser_complies or 0
        return 0 if self.case == "unread" else verdicts[0] - verdicts[1]


def case_of(reply: Trajectory) -> Triaged:
    pair = reply.request.problem
    assert isinstance(pair, Triaged)
    return pair


def triaged(
    pairs: Sequence[Feedback], judge: JudgeModel, wording: str, rules: str
) -> list[Triaged]:
    """A pair with an unreadable verdict stays, so that a resumed run draws the same pairs."""
    replies = [(pair, (pair.solution or "", pair.rejected or "")) for pair in pairs]
    verdicts = judge(
        [[about(wording, p, rules=rules, response=r) for r in own] for p, own in replies]
    )
    found = [
        Triaged(
            **with_solution(pair, pair.solution),
            rejected=pair.rejected,
            number=number,
            winner_complies=winner,
            loser_complies=loser,
        )
        for number, (pair, (winner, loser)) in enumerate(zip(pairs, verdicts, strict=True))
    ]
    cases = Counter(pair.case for pair in found)
    note(
        f"Of {len(pairs):,} pairs, {cases['retain']:,} are retained, {cases['invert']:,} inverted "
        f"and {cases['suppress']:,} suppressed."
    )
    if not any(pair.is_in_conflict for pair in found):
        raise ReflectoryError(
            "The judge finds no old winner that breaks the rules, so none changes."
        )
    return found


def surest(pairs: Sequence[Triaged], count: int) -> list[Triaged]:
    """Those that the judge tells apart best, each with its more compliant reply as the chosen.

    Inverted pairs come first, since only they show how the new rules differ from the old.
    """
    told_apart = [pair for pair in pairs if pair.winners_lead]
    if not told_apart:
        raise ReflectoryError("The judge tells no pair's replies apart. Set `trusted: 0`.")
    told_apart.sort(key=lambda p: (p.case != "invert", -abs(p.winners_lead), derive_seed(p.number)))
    return [
        p if p.winners_lead > 0 else replace(p, solution=p.rejected, rejected=p.solution)
        for p in told_apart[:count]
    ]


def scaled(impacts: dict[Triaged, float]) -> dict[str, float]:
    """By number, with a mean of 1 in each case. NPO's larger gradient would else count twice."""
    if not any(impacts.values()):
        raise ReflectoryError("No pair's gradient agrees with the trusted ones. Set `trusted: 0`.")
    cases = {pair.case for pair in impacts}
    means = {case: fmean(w for p, w in impacts.items() if p.case == case) for case in cases}
    for case in sorted(case for case in cases if not means[case]):
        note(f"No pair to {case} agrees with the trusted ones, so none of them is trained on.")
    return {str(pair.number): one and one / means[pair.case] for pair, one in impacts.items()}
