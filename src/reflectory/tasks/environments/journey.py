"""Following a support procedure whose branches depend on what tools return (arXiv:2601.00596).

    reward = 0 if the calls are not the expected ones in order, else the share of right arguments

A procedure is an acyclic graph with a tool at each step. A scenario is one path through it.
"""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from numpy.random import Generator
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.settings import Settings
from reflectory.tasks.environments.interface import StepResult, Task
from reflectory.tasks.environments.tools import Toolbox

Form = Literal["complete", "missing_input", "failing_tool"]
Call = tuple[str, dict[str, str]]  # a tool's name, and its arguments

ACCOUNT, FAILURE = "account", "Error: this service is down."
# By tool: the detail that it needs from the customer, and its two results. The first always opens
# a procedure, and returns the account that each of the others takes too.
TOOLS = {
    "find_account": ("phone", ("personal", "business")),
    "check_identity": ("postcode", ("confirmed", "doubtful")),
    "track_order": ("order", ("shipped", "waiting")),
    "check_payment": ("invoice", ("paid", "unpaid")),
    "check_warranty": ("serial", ("covered", "expired")),
    "check_voucher": ("voucher", ("valid", "spent")),
    "check_stock": ("product", ("available", "gone")),
    "book_visit": ("branch", ("booked", "full")),
    "reopen_case": ("case", ("reopened", "archived")),
    "issue_refund": ("card", ("refunded", "declined")),
}
OPENING, *_OTHERS = TOOLS
RULES = (
    "You work in customer support. Follow the procedure, and make no other call. If a tool fails, "
    "or the customer has not given a detail that the next tool needs, stop and tell the customer."
)
END = "reply to the customer"


@dataclass(frozen=True)
class Scenario:
    procedure: dict[str, tuple[str | None, ...]]  # by tool, the next one after each result
    results: dict[str, int]  # which of its two each tool gives
    details: dict[str, str]  # the true ones
    withheld: str | None = None  # a detail
    failing: str | None = None  # a tool

    @property
    def expected(self) -> list[Call]:
        calls: list[Call] = []
        tool: str | None = OPENING
        while tool and TOOLS[tool][0] != self.withheld:
            calls.append((tool, {name: self.details[name] for name in _parameters(tool)}))
            tool = None if tool == self.failing else self.procedure[tool][self.results[tool]]
        return calls

    def instruction(self, tool: str) -> str:
        branches = zip(TOOLS[tool][1], self.procedure[tool], strict=True)
        said = (f"If {result}, {f'call {then}' if then else END}." for result, then in branches)
        return f"After {tool}: {' '.join(said)}"


def _parameters(tool: str) -> list[str]:
    return [ACCOUNT] * (tool != OPENING) + [TOOLS[tool][0]]


def score(made: list[Call], expected: list[Call]) -> float:
    if [tool for tool, _ in made] != [tool for tool, _ in expected]:
        return 0
    pairs = zip(made, expected, strict=True)
    right = [
        given[name].strip().casefold() == value.casefold()
        for (_, given), (_, wanted) in pairs
        for name, value in wanted.items()
    ]
    return sum(right) / len(right)


class Journey(Settings):
    """The `options` of the environment `journey`."""

    steps: int = Field(default=5, ge=2, le=len(TOOLS))
    """The number of steps in a procedure, each with a tool. A scenario takes some of them."""
    forms: tuple[Form, ...] = Field(
        default=("complete", "missing_input", "failing_tool"), min_length=1
    )
    """The kinds of scenario, which are equally common."""
    agent: Literal["static", "dynamic"] = "static"
    """A `static` agent is shown the whole procedure at once. A `dynamic` one is told only its next
    step, with each result. The scenarios are the same."""

    @property
    def turns(self) -> int:
        return self.steps + 1

    def drawn(self, seed: int) -> Scenario:
        random = random_stream("journey", seed)
        tools = [OPENING, *random.permutation(_OTHERS)[: self.steps - 1].tolist()]
        needed = [ACCOUNT, *(detail for detail, _ in TOOLS.values())]
        whole = Scenario(
            {tool: _branches(tools[n + 1 :], n == 0, random) for n, tool in enumerate(tools)},
            {tool: int(random.integers(2)) for tool in TOOLS},
            {name: f"{name[0].upper()}{random.integers(1000, 10_000)}" for name in needed},
        )
        path = [tool for tool, _ in whole.expected]
        match self.forms[random.integers(len(self.forms))]:
            case "missing_input":  # never the first, or saying nothing would be right
                return replace(whole, withheld=TOOLS[str(random.choice(path[1:]))][0])
            case "failing_tool":
                return replace(whole, failing=str(random.choice(path)))
        return whole

    def demonstration(self, seed: int) -> tuple[str, ...]:
        env, dialogue = JourneyEnv(self), list[str]()
        env.begin(scenario := self.drawn(seed))
        for tool, arguments in scenario.expected:
            call = json.dumps({"name": tool, "arguments": arguments})
            dialogue += [call, env.step(call).observation]
        if scenario.withheld:
            return (*dialogue, f"I cannot go on without your {scenario.withheld} number.", "")
        last = "Our service is down. Please try later." if scenario.failing else "That is all done."
        return (*dialogue, last, "")


def _branches(later: list[str], must_go_on: bool, random: Generator) -> tuple[str | None, ...]:
    """One result leads to the very next step, so that every step can be reached."""
    following = later[0] if later else None
    others: list[str | None] = [*later[1:], *[None] * (not must_go_on)]
    pair = following, others[random.integers(len(others))] if others else following
    return pair[::-1] if random.random() < 0.5 else pair


class JourneyEnv(Toolbox):
    def __init__(self, settings: Journey) -> None:
        super().__init__(*map(self._function, TOOLS))
        self.is_dynamic, self.settings = settings.agent == "dynamic", settings

    def reset(self, task: Task) -> str:
        return self.begin(self.settings.drawn(task["seed"]))

    def begin(self, scenario: Scenario) -> str:
        self.scenario, self.made = scenario, list[Call]()
        steps = [] if self.is_dynamic else map(scenario.instruction, scenario.procedure)
        # In the catalogue's order, and for tools of no use too, so that they betray no path.
        given = (detail for detail, _ in TOOLS.values() if detail != scenario.withheld)
        details = ", ".join(f"{name} {scenario.details[name]}" for name in given)
        customer = f"Customer: Please help me. These are my numbers: {details}."
        return "\n".join([RULES, f"First call {OPENING}.", *steps, customer])

    def step(self, action: str) -> StepResult:
        result = super().step(action)
        if not result.done:
            return result
        return replace(result, reward=score(self.made, self.scenario.expected))

    def _function(self, tool: str) -> Callable[..., str]:
        def function(*values: str) -> str:
            self.made.append((tool, dict(zip(_parameters(tool), values, strict=True))))
            return self._result(tool)

        kind = inspect.Parameter.POSITIONAL_ONLY
        parameters = [inspect.Parameter(name, kind, annotation=str) for name in _parameters(tool)]
        function.__name__, function.__doc__ = tool, f"Says {' or '.join(TOOLS[tool][1])}."
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return function

    def _result(self, tool: str) -> str:
        scenario = self.scenario
        if tool == scenario.failing:
            return FAILURE
        said = [f"Result: {TOOLS[tool][1][scenario.results[tool]]}."]
        if tool == OPENING:
            said.append(f"The account is {scenario.details[ACCOUNT]}.")
        if self.is_dynamic and tool in scenario.procedure:
            then = scenario.procedure[tool][scenario.results[tool]]
            said.append(f"Next, {f'call {then}' if then else END}.")
        return " ".join(said)
