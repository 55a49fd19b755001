"""Sequences merged into a tree, so that a prefix which they share is computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reflectory.engine.model_input import ModelInput, has_images

Indices = NDArray[np.int64]

MIN_BLOCK = 96  # queries in one call of attention


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _in_tree_order(sequences: Sequence[ModelInput]) -> Iterator[tuple[int, int]]:
    """Each sequence's index, and how many tokens it shares with the one yielded before it."""
    keys = [sequence.ids for sequence in sequences]
    previous: Sequence[int] = ()
    for index in sorted(range(len(keys)), key=keys.__getitem__):
        yield index, _shared_length(previous, keys[index])
        previous = keys[index]


def distinct_tokens(sequences: Sequence[ModelInput]) -> int:
    """How many nodes their tree has."""
    distinct = list(set(sequences))
    return sum(len(distinct[index]) - overlap for index, overlap in _in_tree_order(distinct))


def cut_by_tokens(
    sequences: Sequence[ModelInput], budget: int, shared: bool = True
) -> list[list[int]]:
    """Indices of micro-batches of at most `budget` computed tokens, or of one longer sequence.

    With `shared` off, a micro-batch is charged for padding to its longest sequence.
    """
    order, batches, start = list(_in_tree_order(sequences)), [], 0
    while start < len(order):
        size = longest = len(sequences[order[start][0]])
        # Places to cut: how many shared tokens the next micro-batch would repeat, and minus its
        # start. The least of them repeats the fewest tokens, and on a tie is the latest.
        cuts = []
        for end in range(start + 1, len(order)):
            index, overlap = order[end]
            length, half_full = len(sequences[index]), 2 * size >= budget
            longest = max(longest, length)
            size = size + length - overlap if shared else longest * (end - start + 1)
            if size > budget or (shared and half_full):
                cuts.append((overlap, -end))
            if size > budget:
                break
        stop = -min(cuts)[1] if cuts and size > budget else len(order)
        batches.append([index for index, _ in order[start:stop]])
        start = stop
    return batches


@dataclass(frozen=True)
class Block:
    """A run of nodes, and every node that one of them can attend to."""

    queries: Indices
    keys: Indices


class PrefixTree:
    """Nodes in depth-first order: `a` is an ancestor of `b` when a <= b < subtree_ends[a]."""

    def __init__(self, sequences: Sequence[ModelInput]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        path = np.empty(0, dtype=np.int64)
        self.paths: list[Indices] = [path] * len(sequences)  # each sequence's nodes
        self.subtree_ends = np.zeros(sum(map(len, sequences)), dtype=np.int64)
        for index, overlap in _in_tree_order(sequences):
            fresh = sequences[index].ids[overlap:]
            path = np.concatenate([path[:overlap], len(tokens) + np.arange(len(fresh))])
            tokens += fresh
            positions += range(overlap, overlap + len(fresh))
            self.paths[index] = path
            self.subtree_ends[path] = len(tokens)
        self.subtree_ends = self.subtree_ends[: len(tokens)]
        self.tokens = np.array(tokens, dtype=object if has_images(tokens) else np.int64)
        self.positions = np.array(positions, dtype=np.int64)

    def blocks(self) -> Iterator[Block]:
        """Cut attention into pieces whose size follows a sequence's length, not the batch's.

        In depth-first order, a run's ancestors outside it are all ancestors of its first node.
        """
        start = 0
        while start < len(self.tokens):
            ancestors = np.flatnonzero(self.subtree_ends[:start] > start)
            # Deep runs are longer, so that gathering their ancestors stays a bounded overhead.
            stop = min(start + max(MIN_BLOCK, len(ancestors) // 4), len(self.tokens))
            queries = np.arange(start, stop)
            yield Block(queries, np.concatenate([ancestors, queries]))
            start = stop

    def visibility(self, block: Block, window: int | None) -> NDArray[np.bool_]:
        """[queries, keys]: which keys each query attends to."""
        queries, keys = block.queries[:, None], block.keys[None, :]
        visible: NDArray[np.bool_] = (keys <= queries) & (queries < self.subtree_ends[keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[keys] < window
        return visible
