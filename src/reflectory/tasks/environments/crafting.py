"""A planning environment: make a target item from an inventory, one rule at a time.

    have ore coal sand want nail
    mix ore coal    > got iron
    mix iron        > got nail

Inputs are not used up. Each item has one rule, so the gold plan is the shortest.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from reflectory.errors import ReflectoryError
from reflectory.seeding import derive_seed, random_stream
from reflectory.settings import Settings
from reflectory.tasks.environments.interface import StepResult, Task

Theme = Literal["forge", "kitchen", "alchemy"]

TIER = 4  # items in each. Those of the first are raw.
DISTRACTORS = 2
_TIERS: dict[Theme, str] = {
    "forge": """ore coal sand log  iron glass plank brick  nail lens wheel oven
        hinge lamp cart kiln  gate beacon wagon mill  castle tower train city""",
    "kitchen": """grain milk egg fruit  flour cream yolk juice  dough butter custard syrup
        bread pastry pudding candy  toast pie trifle cake  picnic dinner party feast""",
    "alchemy": """herb dew ash salt  sap mist lye brine  tonic cloud soap pearl
        potion storm balm charm  elixir spirit cure amulet  phoenix genie golem relic""",
}
ITEMS = {theme: tiers.split() for theme, tiers in _TIERS.items()}
_PLACE = {item: n for items in ITEMS.values() for n, item in enumerate(items)}
NOTHING = "nothing"


@cache
def rules() -> dict[str, tuple[str, ...]]:
    """Each item's inputs. The first is of the tier below, and is first in no other rule."""
    made: dict[str, tuple[str, ...]] = {}
    for theme, items in ITEMS.items():
        random = random_stream("crafting rules", theme)
        for start in range(TIER, len(items), TIER):
            for place, below in enumerate(random.permutation(items[start - TIER : start]).tolist()):
                others = [item for item in items[: max(start - TIER, TIER)] if item != below]
                while True:
                    inputs = (below, str(random.choice(others)))[: 2 if place else 1]
                    if {*inputs} not in map(set, made.values()):
                        break
                made[items[start + place]] = inputs
    return made


@cache
def _outputs() -> dict[frozenset[str], str]:
    return {frozenset(inputs): item for item, inputs in rules().items()}


@dataclass(frozen=True)
class Quest:
    held: frozenset[str]
    target: str

    @classmethod
    def read(cls, question: str) -> Self:
        _, *held, _, target = question.splitlines()[-1].split()
        return cls(frozenset(held), target)

    @property
    def question(self) -> str:
        return f"have {' '.join(sorted(self.held, key=_PLACE.__getitem__))} want {self.target}"

    @property
    def plan(self) -> list[str]:
        """The items to make, in order."""
        needed, pending = set(), [self.target]
        while pending:
            if (item := pending.pop()) not in self.held:
                needed.add(item)
                pending += rules()[item]
        return sorted(needed, key=_PLACE.__getitem__)


def longest_plan(theme: Theme) -> int:
    raw, made = frozenset(ITEMS[theme][:TIER]), ITEMS[theme][TIER:]
    return max(len(Quest(raw, item).plan) for item in made)


class Crafting(Settings):
    """The `options` of the environment `crafting`."""

    themes: tuple[Theme, ...] = Field(default=("forge",), min_length=1)
    """The sets of crafting rules to draw quests from. No item is in two themes."""
    horizon: tuple[int, int] = (2, 4)
    """The smallest and the largest number of steps in a quest's shortest plan."""
    spare_turns: NonNegativeInt = 0
    """The number of turns that the model gets beyond the length of the shortest plan."""
    quality: float = Field(default=1, gt=0, le=1)
    """The probability that a step of a demonstration includes its rule's second input. Values
    below 1 give demonstrations with mistakes."""
    show_rules: bool = False
    """Whether to list the rules in the prompt, for a model that was not pre-trained on them."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        longest = min(map(longest_plan, self.themes))
        if not 1 <= self.horizon[0] <= self.horizon[1] <= longest:
            raise ValueError(
                f"`horizon` is the fewest and the most steps, from 1 to {longest} in these themes"
            )
        return self

    def draw(self, random: np.random.Generator, for_test: bool = False) -> Quest:
        """A tenth of all quests are for tests, whatever the seed. Nothing is trained on them."""
        items = ITEMS[self.themes[random.integers(len(self.themes))]]
        steps = random.integers(self.horizon[0], self.horizon[1] + 1)
        while True:
            plan = [items[random.integers(TIER, len(items))]]
            while True:
                inputs = sorted({i for item in plan for i in rules()[item]} - {*plan})
                if len(plan) == steps or not (more := [i for i in inputs if i in rules()]):
                    break
                plan.append(more[random.integers(len(more))])
            spare = [item for item in items if item not in plan and item not in inputs]
            extra = [spare[n] for n in random.permutation(len(spare))[:DISTRACTORS]]
            quest = Quest(frozenset(inputs + extra), plan[0])
            if len(plan) == steps and (derive_seed(quest.question) % 10 == 0) == for_test:
                return quest

    def quests(self, count: int, seed: int, for_test: bool) -> dict[str, tuple[str, ...]]:
        """Questions, each with a demonstration."""
        random, repeats = random_stream(repr((self.themes, self.horizon)), seed, for_test), 0
        quests: dict[Quest, None] = {}
        while len(quests) < count:
            repeats = repeats + 1 if (quest := self.draw(random, for_test)) in quests else 0
            if repeats > 100:
                raise ReflectoryError(
                    f"There are hardly more than {len(quests):,} such quests. Lower `problems`."
                )
            quests[quest] = None
        return {self._asked(quest): self.demonstrate(quest, random) for quest in quests}

    def demonstrate(
        self, quest: Quest, random: np.random.Generator, careful: frozenset[str] = frozenset()
    ) -> tuple[str, ...]:
        """Rules whose first input is among `careful` are always applied rightly."""
        env, dialogue = CraftingEnv(self), list[str]()
        env.reset({"question": quest.question})
        while True:
            inputs = rules()[Quest(frozenset(env.held), quest.target).plan[0]]
            recalls = inputs[0] in careful or random.random() < self.quality
            result = env.step(action := " ".join(["mix", *inputs[: 2 if recalls else 1]]))
            dialogue += [action, result.observation]
            if result.done:
                return tuple(dialogue)

    def _asked(self, quest: Quest) -> str:
        if not self.show_rules:
            return quest.question
        [items] = (items for items in ITEMS.values() if quest.target in items)
        listed = (f"mix {' '.join(rules()[item])} gives {item}" for item in items[TIER:])
        return "\n".join([*listed, "Reply with one mix at a time.", quest.question])


class CraftingEnv:
    def __init__(self, settings: Crafting) -> None:
        self.settings = settings

    def reset(self, task: Task) -> None:
        quest = Quest.read(task["question"])
        self.held, self.target = set(quest.held), quest.target
        self.turns_left = len(quest.plan) + self.settings.spare_turns

    def step(self, action: str) -> StepResult:
        verb, *inputs = action.casefold().strip(" .\n").rpartition("\n")[2].split() or [""]
        can_mix = verb == "mix" and len(inputs) == len({*inputs}) and self.held >= {*inputs}
        made = _outputs().get(frozenset(inputs)) if can_mix else None
        self.held |= {made} if made else set()
        self.turns_left -= 1
        won = self.target in self.held
        observation = f"got {made}" if made else NOTHING
        return StepResult(observation, won or not self.turns_left, float(won), not can_mix)
