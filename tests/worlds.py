"""Environments, tools and graders as a user would write them. Tests name them by this file."""

import os
import time


class Parity:
    """Any text is a move. An even total length wins, so a random model wins half the time."""

    def __init__(self, turns=3, padding=0):
        self.turns, self.padding, self.total = turns, padding, 0

    def reset(self, task):
        return f"Game {task['seed']}."

    def step(self, action):
        self.turns, self.total = self.turns - 1, self.total + len(action)
        told = {"observation": f"total {self.total}{' and' * self.padding}", "invalid": not action}
        return told if self.turns else {**told, "done": True, "reward": self.total % 2 == 0}


class Slides(Parity):
    """Each observation shows a new image."""

    def step(self, action):
        from PIL import Image

        from reflectory.images.store import add

        told = super().step(action)
        return told | {"observation": f"Now {add(Image.new('RGB', (8, 8), self.total))}"}


class Faulty(Parity):
    """On its second turn, and only for the question that names the fault."""

    def reset(self, task):
        self.fault = task["question"]

    def step(self, action):
        if self.turns == 2:
            faults = {
                "raises": lambda: 1 / 0,
                "hangs": lambda: time.sleep(60),
                "dies": lambda: os._exit(3),
            }
            faults.get(self.fault, int)()
        return super().step(action)


class Untouchable:
    def __init__(self):
        raise RuntimeError("the environment was touched")


def capital(country: str) -> str:
    """Looks a capital up."""
    if country != "Peru":
        raise ValueError(f"{country} is not known")
    return "Lima"


def nap(seconds: float) -> str:
    time.sleep(seconds)
    return "awake"


def guessing_game(highest):
    import gymnasium

    class Guess(gymnasium.Env):
        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.secret = int(self.np_random.integers(highest))
            return f"Guess a number below {highest}.", {}

        def step(self, action):
            won = int(action) == self.secret
            return "higher" if int(action) < self.secret else "lower", 5 * won, won, False, {}

    return Guess()


def calls_made(messages):
    return sum(len(message.get("tool_calls", ())) for message in messages)


def has_even_length(response):
    return len(response) % 2 == 0


class Spelling:
    """Adds each letter to a word, until "stop". The word "ok" wins, and the end gives it away."""

    def reset(self, task):
        self.word = ""
        return "Spell."

    def step(self, action):
        if action == "stop":
            return {"observation": "It was ok", "done": True, "reward": self.word == "ok"}
        if len(action) != 1:
            return {"observation": "refused", "invalid": True}
        self.word += action
        return f"word={self.word}"
