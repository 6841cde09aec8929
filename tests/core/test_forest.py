import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from oracles import sequence

from tunefork._core.forest import build_forest, count_nodes, cut_micro_batches
from tunefork._objectives.base import BatchItem, sequences_of
from tunefork._training.micro_batching import _balance

# Few distinct tokens, so that shared prefixes, duplicates and whole-sequence prefixes are common.
token_lists = st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=7), min_size=1, max_size=8)


def prefixes(lists):
    return {tuple(ids[: length + 1]) for ids in lists for length in range(len(ids))}


@given(token_lists)
def test_there_is_one_node_for_each_distinct_prefix(lists):
    sequences = [sequence(ids) for ids in lists]
    assert len(build_forest(sequences)) == count_nodes(sequences) == len(prefixes(lists))


@given(token_lists)
def test_each_token_sees_exactly_its_own_sequence_so_far(lists):
    forest = build_forest([sequence(ids) for ids in lists])
    nodes = np.arange(len(forest))
    for ids, path in zip(lists, forest.paths, strict=True):
        for position, node in enumerate(path):
            assert forest.tokens[(nodes <= node) & (node < forest.end)].tolist() == ids[: position + 1]
            assert forest.positions[node] == position


@given(token_lists, st.integers(1, 20), st.integers(1, 2))
def test_micro_batches_hold_each_group_once_within_the_budget_and_one_regime(lists, budget, size):
    groups = [lists[start : start + size] for start in range(0, len(lists), size)]
    cuts = cut_micro_batches([[sequence(ids) for ids in group] for group in groups], budget, lambda length: length > 4)
    assert sorted(index for cut in cuts for index in cut) == list(range(len(groups)))
    for cut in cuts:
        assert len(cut) == 1 or len(prefixes([ids for index in cut for ids in groups[index]])) <= budget
        assert len({max(map(len, groups[index])) > 4 for index in cut}) == 1


def test_a_shared_prefix_counts_once_against_the_budget():
    groups = [[sequence([7] * 100 + [reply] * 5)] for reply in range(8)]
    assert len(cut_micro_batches(groups, 140, lambda _: None)) == 1


def test_a_prompts_completions_stay_in_one_micro_batch_and_on_one_rank():
    groups = [[sequence([prompt] * 40 + [100 + sample] * 10)] for sample in range(4) for prompt in range(4)]
    micro_batches = cut_micro_batches(groups, 135, lambda _: None)
    assert [count_nodes([groups[index][0] for index in each]) for each in micro_batches] == [80] * 4
    shares = _balance([BatchItem(group) for group in groups], 4)
    assert [count_nodes(sequences_of(share)) for share in shares] == [80] * 4
