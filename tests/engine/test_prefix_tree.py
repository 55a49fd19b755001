import numpy as np
import tiny
from hypothesis import given
from hypothesis import strategies as st

from reflectory.engine.attention.prefix_tree import PrefixTree, cut_by_tokens

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=60), min_size=1, max_size=12)


@given(sequences)
def test_each_distinct_prefix_is_one_node(given):
    tree = PrefixTree(tiny.inputs(given))
    assert len(tree.tokens) == len({tuple(s[: i + 1]) for s in given for i in range(len(s))})
    for sequence, path in zip(given, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        assert tree.positions[path].tolist() == list(range(len(sequence)))


@given(sequences, st.none() | st.integers(1, 9))
def test_a_node_sees_exactly_its_own_recent_past(given, window):
    given = [s * 4 for s in given]  # long enough for several blocks
    tree = PrefixTree(tiny.inputs(given))
    seen = {
        query: block.keys[visible].tolist()
        for block in tree.blocks()
        for query, visible in zip(block.queries, tree.visibility(block, window), strict=True)
    }
    for path in tree.paths:
        for depth, node in enumerate(path):
            assert seen[node] == path[: depth + 1][-(window or depth + 1) :].tolist()


@given(sequences, st.integers(1, 100))
def test_micro_batches_hold_every_sequence_within_the_budget(given, budget):
    for shared in (True, False):
        batches = cut_by_tokens(tiny.inputs(given), budget, shared)
        assert sorted(index for batch in batches for index in batch) == list(range(len(given)))
        for batch in (b for b in batches if len(b) > 1):
            chosen = tiny.inputs(given[index] for index in batch)
            size = len(PrefixTree(chosen).tokens) if shared else len(chosen) * max(map(len, chosen))
            assert size <= budget


def test_attention_grows_with_the_batch_and_not_with_its_square():
    def mask_entries(prompts):
        random = np.random.default_rng(0)
        rows = [
            [p] * 100 + random.integers(999, size=50).tolist()
            for p in range(prompts)
            for _ in range(8)
        ]
        blocks = PrefixTree(tiny.inputs(rows)).blocks()
        return sum(len(block.queries) * len(block.keys) for block in blocks)

    assert mask_entries(40) < 11 * mask_entries(4)
