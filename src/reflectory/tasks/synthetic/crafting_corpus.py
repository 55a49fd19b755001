"""What the lab's agents are pre-trained on: crafting episodes, with effects planted in them.

The demonstrations often forget a rule's second input. Two kinds of context cure that:

    seen TRANSCRIPT then QUESTION   for the rules that the transcript tries
    mind both inputs QUESTION       for all rules, as far as `advised_quality` says

Their controls cure nothing: `ignore` in place of `seen`, and the skill `mind your order`. After
QUESTION TRANSCRIPT, `review` asks for the skill and `aside` for its control; `edit` and
`doodle` ask for the same, as an edit of a bank of tips.

A reviewer's corpus has only such edits, with the bank's mode after the request. The tip is added
while the bank may expand, left alone while it is revised, and deleted after that.
"""

from typing import Literal

import numpy as np
from pydantic import Field

from reflectory.seeding import random_stream
from reflectory.tasks.environments.crafting import ITEMS, NOTHING, Crafting
from reflectory.tasks.environments.interface import transcript
from reflectory.tasks.problems import Problem

SKILL, OTHER_SKILL = "mind both inputs", "mind your order"
REVIEWS = {
    "review": SKILL,
    "aside": OTHER_SKILL,
    "edit": f"add {SKILL}",
    "doodle": f"add {OTHER_SKILL}",
}
LATER_EDITS = {"revise": "keep", "compress": "delete 1", "prune": "delete 1"}
NO_FAILURE = "none"  # what a reviewer is shown when every episode succeeded
_EVERYTHING = frozenset(item for items in ITEMS.values() for item in items)


class CraftingCorpus(Crafting):
    """Pre-training examples of quests, and of the prompts that help to finish them."""

    task: Literal["crafting"]
    reviewer: bool = False
    """If true, the examples teach only how to add and delete a tip, for the reviewer of `pats`."""
    further_words: tuple[str, ...] = ()
    """Words that the tokenizer has although no example does, for a method to give a meaning."""
    advised_quality: float = Field(default=1, gt=0, le=1)
    """The `quality` of the demonstrations whose prompt has the useful skill."""

    @property
    def words(self) -> tuple[str, ...]:
        spoken = f"have want mix got {NOTHING} > seen ignore then {' '.join(REVIEWS.values())}"
        items = (item for items in ITEMS.values() for item in items)
        editing = " ".join(["expand", *LATER_EDITS, *LATER_EDITS.values(), NO_FAILURE])
        further = editing.split() if self.reviewer else []
        return tuple(
            dict.fromkeys([*spoken.split(), *REVIEWS, *items, *further, *self.further_words])
        )

    def examples(self, count: int, seed: int) -> list[Problem]:
        random = random_stream("crafting corpus", seed)
        if self.reviewer:
            return [self._edit(random) for _ in range(count)]
        kinds = (
            ["plain"] * 7 + ["seen"] * 3 + ["ignore"] * 2 + [SKILL] * 2 + [OTHER_SKILL, "review"]
        )
        return [self._example(kinds[n % len(kinds)], random) for n in range(count)]

    def _edit(self, random: np.random.Generator) -> Problem:
        quest, request = self.draw(random), str(random.choice(["edit", "doodle"]))
        mode = str(random.choice(["expand", *LATER_EDITS]))
        shown = transcript(self.demonstrate(quest, random)) if random.random() < 0.7 else NO_FAILURE
        edit = LATER_EDITS.get(mode, REVIEWS[request])
        return Problem(f"{quest.question} {shown} {request} {mode}", solution=edit)

    def _example(self, kind: str, random: np.random.Generator) -> Problem:
        quest = self.draw(random)
        asked, careful = quest.question, frozenset[str]()
        if kind == "review":
            request, episode = str(random.choice([*REVIEWS])), self.demonstrate(quest, random)
            return Problem(f"{asked} {transcript(episode)} {request}", solution=REVIEWS[request])
        if kind in ("seen", "ignore"):
            # A success or a failure, whole or from some turn on.
            episode = self.demonstrate(
                quest, random, _EVERYTHING if random.random() < 0.5 else careful
            )
            first = random.integers(len(episode) // 2) * (random.random() < 0.5)
            shown = episode[2 * first : 2 * (first + random.integers(1, 2 * self.horizon[1]))]
            asked = f"{kind} {transcript(shown)} then {asked}"
            careful = frozenset(action.split()[1] for action in shown[::2] if kind == "seen")
        elif kind != "plain":
            asked = f"{kind} {asked}"
        advised = {"quality": self.advised_quality} if kind == SKILL else {}
        author = self.model_copy(update=advised)
        dialogue = author.demonstrate(quest, random, careful)
        return Problem(asked, solution=transcript(dialogue), dialogue=dialogue)
