import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import sequence

from tunefork._core.forest import build_forest
from tunefork._models.fast.folding import Folding, batches_of_like_length

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7).map(sequence), min_size=1, max_size=6)


@given(SEQUENCES)
def test_a_causal_mixer_on_the_paths_folds_to_what_it_gives_each_sequence_alone(sequences):
    forest = build_forest(sequences)
    folding = Folding(forest, torch.device("cpu"))
    mixed = torch.from_numpy(folding.tokens + 1).cumsum(1)[..., None]
    nodes = folding.around(lambda x: x * 10, False, mixed)
    for each, path in zip(sequences, forest.paths, strict=True):
        assert folding.fold(nodes)[0, path, 0].tolist() == (10 * np.cumsum(each.ids + 1)).tolist()


@given(SEQUENCES, st.sampled_from([0, 3, 100]))
def test_every_sequence_is_in_one_batch(sequences, call_cost):
    batches = batches_of_like_length(sequences, call_cost)
    assert sorted(index for batch in batches for index in batch) == list(range(len(sequences)))


def test_a_pair_stays_together_and_short_strangers_go_apart_from_it():
    prompt = [5] * 300
    sequences = [sequence(ids) for ids in ([*prompt, *[6] * 100], [1] * 20, [*prompt, 7], [9] * 24)]
    assert sorted(map(sorted, batches_of_like_length(sequences, call_cost=64))) == [[0, 2], [1, 3]]
