"""Traces that a strategy makes, from which its gain can be trained into a model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from reflectory.engine.loading.resources import Resources
from reflectory.methods.strategy import AnyStrategy, Preparation, Strategy
from reflectory.mining.importing import ImportedTraces
from reflectory.mining.pairs import PAIRS, Pair
from reflectory.mining.traces import Trace, write_traces
from reflectory.tables import write_table
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.grading.final_answer import visible_reply
from reflectory.tasks.model_calls import paid_for
from reflectory.tasks.problems import Attempt, Problem, summarise


class StrategyTrace(Trace):
    """Attempts that are each the final reply of a strategy."""

    strategy: AnyStrategy
    """The strategy: its name, or a map with `name` and its own keys."""

    def run(self, problems: Sequence[Problem], resources: Resources, out: Path) -> dict[str, float]:
        assert isinstance(self.strategy, Strategy)
        asked, named = self.asked_of(problems), self.model
        with resources.generating(named) if isinstance(named, str) else nullcontext(named) as model:
            given = Preparation([*problems], resources, model, self.seed)
            strategy = self.strategy.prepared(given)
            attempts = strategy.attempts(given.write, asked, self.sampling, self.seed, "Tracing")
        pairs = [*dict.fromkeys(filter(None, map(revision_of, attempts)))]
        write_table(out / PAIRS, Pair, pairs)
        calls = [call for attempt in attempts for call in paid_for(attempt.calls)]
        counts = {
            "attempts": len(attempts),
            "calls": len(calls),
            "unusable_calls": sum(call.unusable for call in calls),
            "pairs": len(pairs),
        }
        drafts = summarise([attempt.draft for attempt in attempts])
        names = {"accuracy": "draft_accuracy", "score": "draft_score"}
        of_drafts = {name: drafts[key] for key, name in names.items() if key in drafts}
        return write_traces(out, asked, [*map(_unaided, attempts)], counts) | of_drafts


def revision_of(final: Attempt) -> Pair | None:
    """A rewrite over its draft. If they are graded, it must also have scored higher."""
    draft = final.draft
    chosen, rejected = (visible_reply(one.response).strip() for one in (final, draft))
    if chosen == rejected or draft.truncated or final.truncated:
        return None
    if final.dialogue or not _is_aided(final):
        return None
    is_better = draft.has_verdict and final.has_verdict and (final.score or 0) > (draft.score or 0)
    if final.answer is not None and not is_better:
        return None
    return Pair(final.problem_id, final.question, chosen, rejected)


def _is_aided(final: Attempt) -> bool:
    leaders = [call.leader for call in final.calls if call.leader is not None]
    return final.calls[leaders[-1]].aided


def _unaided(final: Attempt) -> Attempt:
    """Without thinking that is about drafts and remarks, which a student will not be shown."""
    if final.truncated or not _is_aided(final):
        return final
    turns = [t if n % 2 else visible_reply(t).strip() for n, t in enumerate(final.dialogue)]
    response = transcript(turns) or visible_reply(final.response).strip()
    return replace(final, response=response, dialogue=tuple(turns))


def _traces_of_their_kind(given: Any) -> Any:
    keys = given.keys() if isinstance(given, dict) else set()
    if keys & {"file", "hub"}:
        return ImportedTraces.model_validate(given)
    return (StrategyTrace if "strategy" in keys else Trace).model_validate(given)


Traces = Annotated[Trace | StrategyTrace | ImportedTraces, BeforeValidator(_traces_of_their_kind)]
