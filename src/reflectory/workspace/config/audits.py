"""Whether an audit suits the arms and the benchmarks of its recipe."""

from collections.abc import Iterator, Mapping, Sequence

from reflectory.errors import suggest
from reflectory.evaluation.audits.base import Audit
from reflectory.evaluation.audits.contrastive import Contrastive
from reflectory.evaluation.audits.regimes import RegimeStays
from reflectory.evaluation.audits.tool_use import ToolUse
from reflectory.methods.arms import Student
from reflectory.methods.strategy import Strategy
from reflectory.tasks.data.sources import Source


def audit_mistakes(
    key: str, audit: Audit, arms: Mapping[str, Student], benchmarks: Mapping[str, Sequence[Source]]
) -> Iterator[str]:
    for name in (name for name in audit.arms if name not in arms):
        yield f"{key}.arms: there is no student '{name}'. {suggest(name, arms)}"
    named = audit.benchmark if isinstance(audit, Contrastive | RegimeStays | ToolUse) else None
    if named and named not in benchmarks:
        yield f"{key}.benchmark: there is no benchmark '{named}'. {suggest(named, benchmarks)}"
    elif isinstance(audit, ToolUse):
        tested = (one for name in ([named] if named else benchmarks) for one in benchmarks[name])
        if not any(one.environment and one.environment.may_have_tools for one in tested):
            yield f"{key}: it needs test problems with answers, whose `environment` has tools."
    elif isinstance(audit, Contrastive) and not arms:
        yield f"{key}: it compares students with their starts, and there is no student."
    elif not isinstance(audit, Contrastive) or audit.prompts:  # it asks single questions
        for name in sorted(arms.keys() & (audit.arms or arms)):
            if isinstance(method := arms[name].method, Strategy) and method.needs_episodes:
                yield f"{key}: {name} only plays episodes, so list the other `arms`."
