"""Sorting preference pairs by which of their replies follow some rules, for `realign`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from reflectory.engine.trajectory import Trajectory
from reflectory.errors import ReflectoryError
from reflectory.mining.pairs import Feedback, with_solution
from reflectory.mining.verdicts import REPLY, YesOrNoJudge, about
from reflectory.progress import note

RULES_PROMPT = "These are the rules:\n{rules}\n\n" + REPLY + "Does the reply follow every rule?"


@dataclass(frozen=True)
class Triaged(Feedback):
    number: int = 0  # among the old pairs
    winner_complies: float = 0  # how sure the judge is of that
    loser_complies: float = 0

    @property
    def case(self) -> Literal["retain", "invert", "suppress"]:
        if self.winner_complies > 0.5:
            return "retain"
        return "invert" if self.loser_complies > 0.5 else "suppress"


def case_of(reply: Trajectory) -> Triaged:
    pair = reply.request.problem
    assert isinstance(pair, Triaged)
    return pair


def triaged(
    pairs: Sequence[Feedback], judge: YesOrNoJudge, wording: str, rules: str
) -> list[Triaged]:
    """A pair with an unreadable verdict is left out."""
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
        if winner is not None and loser is not None
    ]
    cases = Counter(pair.case for pair in found)
    note(
        f"Of {len(pairs):,} pairs, {cases['retain']:,} are retained, {cases['invert']:,} inverted "
        f"and {cases['suppress']:,} suppressed."
    )
    if cases.keys() <= {"retain"}:
        raise ReflectoryError(
            "The judge finds no old winner that breaks the rules, so none changes."
        )
    return found


def surest(pairs: Sequence[Triaged], count: int) -> list[Triaged]:
    """Those that the judge tells apart best, each with its more compliant reply as the chosen."""
    ranked = sorted(pairs, key=lambda pair: -abs(pair.winner_complies - pair.loser_complies))
    told_apart = [pair for pair in ranked if pair.winner_complies != pair.loser_complies]
    if not told_apart:
        raise ReflectoryError("The judge tells no pair's replies apart. Set `trusted: 0`.")
    return [
        p
        if p.winner_complies > p.loser_complies
        else replace(p, solution=p.rejected, rejected=p.solution)
        for p in told_apart[:count]
    ]
