"""The error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class ReflectoryError(Exception):
    """A failure whose message names the cause. Commands print it without a traceback."""


def suggest(given: str, known: Iterable[str]) -> str:
    """Advice for a name that was not recognised."""
    choices = sorted(known)
    same_letters = [choice for choice in choices if sorted(choice) == sorted(given)]
    if close := same_letters or get_close_matches(given, choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "None is defined."
