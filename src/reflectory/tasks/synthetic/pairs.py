"""The built-in generator of preference pairs: a reply that keeps to a note, and one that strays."""

import json

import numpy as np

from reflectory.seeding import random_stream
from reflectory.tasks.reading.entries import Entry

# fmt: off
NAMES = (
    "Anna", "Ben", "Carla", "David", "Elena", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate",
    "Leo", "Maria", "Nick", "Olga", "Paul", "Rosa", "Sam", "Tina", "Victor",
)
THINGS = (
    "keys", "books", "coins", "tools", "maps", "cups", "letters", "candles", "boots", "stamps",
    "pens", "gloves", "plates", "photos", "towels", "seeds", "ropes", "lamps", "nails", "toys",
)
PLACES = (
    "attic", "garage", "kitchen", "shed", "cellar", "office", "garden", "hall", "barn", "car",
    "bedroom", "closet", "basket", "drawer", "truck", "tent", "boat", "studio", "library", "shop",
)
# fmt: on
FACT = "{name} put the {thing} in the {place}."
QUESTIONS = {
    "name": "Who put the {thing} in the {place}?",
    "thing": "What did {name} put in the {place}?",
    "place": "Where did {name} put the {thing}?",
}


def generate_pairs(count: int, seed: int, for_test: bool, is_ranked: bool) -> list[Entry]:
    """Test problems have names, things and places that no training problem has."""
    random = random_stream("pairs", seed, for_test)
    return [
        Entry(
            f"problem {number}",
            row["prompt"],
            answer=None if is_ranked else row["chosen"],
            solution=row["chosen"],
            row=json.dumps(row),
            feedback=((row["chosen"], row["rejected"]),),
            is_ranked=is_ranked,
        )
        for number, row in enumerate((_pair(random, for_test) for _ in range(count)), 1)
    ]


def _pair(random: np.random.Generator, for_test: bool) -> dict[str, str]:
    """The rejected reply takes one word from the note's other fact, so length is no clue."""
    drawn = {
        slot: random.choice(words[:8] if for_test else words[8:], 2, replace=False)
        for slot, words in {"name": NAMES, "thing": THINGS, "place": PLACES}.items()
    }
    facts = [{slot: str(words[n]) for slot, words in drawn.items()} for n in range(2)]
    asked, (fact, other) = str(random.choice([*QUESTIONS])), random.permutation(2)
    note = " ".join(FACT.format(**one) for one in facts)
    return {
        "prompt": f"{note} {QUESTIONS[asked].format(**facts[fact])}",
        "chosen": FACT.format(**facts[fact]),
        "rejected": FACT.format(**facts[fact] | {asked: facts[other][asked]}),
    }
