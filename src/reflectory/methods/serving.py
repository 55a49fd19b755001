"""Whether an arm's methods can work with a back end."""

from collections.abc import Iterator

from reflectory.engine.vllm.scoring import ONLY_AT_ONE
from reflectory.engine.vllm.settings import Vllm
from reflectory.methods.arms import Arm
from reflectory.methods.base import Hook, Method
from reflectory.training.ahead import NEEDS_A_SERVER, NOT_PLAIN


def objections_to_serving(arm: Arm, backend: Vllm | None) -> Iterator[str]:
    for phase in (phase for phase in arm.schedule if phase.training.rollouts_ahead):
        if not (backend and backend.has_own_gpus(arm.start)):
            yield NEEDS_A_SERVER
        elif not _may_sample_ahead(phase.method):
            yield f"{phase.method.name} {NOT_PLAIN}"
    if not backend:
        return
    if backend.transfer == "direct" and backend.gpus and arm.compute.machines > 1:
        yield "`backend.transfer: direct` reaches GPUs of their own only on a single machine."
    if isinstance(reader := arm.methods[-1].answerer, str):
        yield f"its test runs '{reader}' where the server needs the GPUs. Use `backend: local`."
    if arm.start in backend.scorers:
        yield f"it starts from '{arm.start}', so that cannot be one of `backend.scorers`."
    for method in (part for whole in arm.methods for part in _parts(whole)):
        if method.steers_decoding:
            yield (
                f"{method.name} takes part in decoding each token, which a server does not allow. "
                "Run it with `backend: local`."
            )
        for name in _served_by(method, backend):
            if not method.takes_served_teachers:
                yield (
                    f"{method.name} needs more of '{name}' than a server tells. Take it out of "
                    "`backend.scorers`, or use a method such as `opd` with `tokens: sampled` or "
                    "`tokens: top_k`."
                )
            if name in backend.urls and backend.urls[name] == backend.urls.get(arm.start):
                yield f"'{name}' and '{arm.start}' cannot share a server in `backend.urls`."
    for phase in arm.schedule:
        if phase.training.temperature != 1 and _served_by(phase.method, backend):
            yield f"`temperature` is {phase.training.temperature:g}, but {ONLY_AT_ONE}."


def _parts(method: Method) -> list[Method]:
    """With its hosts."""
    return [block for _, block in method.blocks() if isinstance(block, Method)]


def _served_by(method: Method, backend: Vllm) -> list[str]:
    return [named.name for named in method.references() if named.name in backend.scorers]


def _may_sample_ahead(method: Method) -> bool:
    """A user's method need not declare its hooks, so only its objective will tell."""
    if any(part.has_own_plan or part.steers_decoding for part in _parts(method)):
        return False
    is_ours = all(type(part).__module__.startswith(__package__) for part in _parts(method))
    return not is_ours or Hook.GROUPS in method.hooks
