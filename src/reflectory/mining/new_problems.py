"""Keeping test problems out of those that are made up after curation."""

from reflectory.engine.loading.resources import Resources
from reflectory.tables import read_table
from reflectory.tasks.data.decontamination import TestProblems
from reflectory.tasks.data.splits import RESERVED
from reflectory.tasks.problems import Problem


def reserved_in(resources: Resources) -> TestProblems:
    """A workspace gives its table to any block that `makes_problems`."""
    path = resources.folders.get(RESERVED)
    return TestProblems(read_table(path, Problem) if path else resources.reserved)
