"""Prefix trees and their planning."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nemo_ext.algorithms.batch import TrainingItem
from nemo_ext.models.qwen2_vl.positions import mrope_positions
from nemo_ext.packing.planner import Planner
from nemo_ext.trainer.micro_batch import MicroBatch, deferred_micro_batches
from tests.support.batches import plain

IMAGE = 9


@st.composite
def trajectories(draw):
    """Draws a trajectory from only a few ids and images, so that trajectories often share a prefix."""
    context, images = [1], []
    for piece in draw(st.lists(st.sampled_from([1, 2, "a", "b"]), max_size=5)):
        if isinstance(piece, str):
            images.append((len(context), piece, 3))
            context += [IMAGE] * 3
        context.append(piece if isinstance(piece, int) else 3)
    return plain(context, draw(st.lists(st.integers(1, 2), min_size=1, max_size=5)), images)


def contents(trajectory):
    tokens = trajectory.token_ids.tolist()
    for span in trajectory.images:
        tokens[span.start : span.stop] = [(span.image.key, index) for index in range(span.image.tokens)]
    return tokens


def row_contents(pack):
    tokens = pack.token_ids.tolist()
    features = [(image.key, index) for image in pack.images for index in range(image.tokens)]
    for row, feature in zip(pack.image_rows, pack.feature_rows, strict=True):
        tokens[row] = features[feature]
    return tokens


def visible_rows(pack):
    """Yields, for each token of a pack, the rows that a bottom-right causal mask lets it see."""
    for keys, queries in zip(np.split(pack.key_rows, pack.key_lengths.cumsum()), pack.query_lengths, strict=False):
        yield from (keys[: len(keys) - queries + index + 1] for index in range(queries))


@given(
    st.lists(trajectories(), min_size=1, max_size=12),
    st.integers(4, 60),
    st.booleans(),
    st.integers(1, 3),
    st.integers(1, 4),
)
def test_every_target_is_predicted_from_exactly_its_own_history(batch, budget, share, ranks, multiple):
    shares = Planner(mrope_positions, budget, share, ranks, multiple).plan(
        batch, [index // 3 for index in range(len(batch))]
    )
    assert len(shares) == ranks and len({len(packs) for packs in shares}) == 1
    packs = [pack for packs in shares for pack in packs]
    assert sorted(member for pack in packs for member in pack.members) == list(range(len(batch)))
    for pack in packs:
        assert len(pack.token_ids) % multiple == 0
        assert len(pack.token_ids) < budget + multiple or len(pack.members) == 1
        tokens, visible = row_contents(pack), list(visible_rows(pack))
        targets = iter(zip(pack.target_rows, pack.target_ids, strict=True))
        for trajectory in (batch[member] for member in pack.members):
            for index in np.flatnonzero(trajectory.is_target):
                row, target = next(targets)
                assert target == trajectory.token_ids[index] and visible[row][-1] == row
                assert [tokens[seen] for seen in visible[row]] == contents(trajectory)[:index]
                assert np.array_equal(pack.positions[:, visible[row]], mrope_positions(trajectory)[:, :index])


@given(st.lists(trajectories(), min_size=1, max_size=12))
def test_each_distinct_prefix_and_image_stands_once(batch):
    [[pack]] = Planner(mrope_positions, 10_000).plan(batch, range(len(batch)))
    assert len(pack.token_ids) == len({tuple(contents(each)[:end]) for each in batch for end in range(1, len(each))})
    assert sorted(image.key for image in pack.images) == sorted(
        {span.image.key for each in batch for span in each.images}
    )


@given(st.lists(trajectories(), min_size=1, max_size=8), st.integers(4, 60), st.booleans(), st.integers(1, 4))
def test_a_planned_pack_knows_its_size_and_a_rank_builds_the_same_micro_batch_from_it(batch, budget, share, multiple):
    items = [
        TrainingItem(each, 0, {"one": np.broadcast_to(index, each.target_count), "own": np.arange(each.target_count)})
        for index, each in enumerate(batch)
    ]
    for planned in Planner(mrope_positions, budget, share, 3, multiple).assign(batch, [0] * len(batch)):
        sent = pickle.loads(pickle.dumps(deferred_micro_batches(planned, items)))
        for each, theirs in zip(planned, sent, strict=True):
            pack, tokens = each.pack, len(each.pack.token_ids) - each.pack.padding
            keys = sum(map(len, list(visible_rows(pack))[:tokens]))
            assert each.size[:3] == pack.size[:3] == (tokens, keys, len(pack.target_ids))
            assert [image.key for image in each.size.images] == [image.key for image in pack.images]
            assert each.length == len(pack.token_ids) and row_contents(theirs.pack) == row_contents(pack)
            np.testing.assert_equal(theirs.columns, MicroBatch.of(pack, items).columns)


def test_without_sharing_every_sequence_and_image_is_whole():
    batch = [plain([1, IMAGE, IMAGE, 3], [4, 5], [(1, "a", 2)])] * 3
    [[pack]] = Planner(mrope_positions, 100, share=False).plan(batch, [0] * 3)
    assert (len(pack.token_ids), len(pack.images)) == (15, 3)


def test_a_group_over_the_budget_repeats_its_prompt_once_for_each_part():
    batch = [plain([1] * 10, [index + 2] * 6) for index in range(8)]
    [packs] = Planner(mrope_positions, 30).plan(batch, [0] * 8)
    assert [len(pack.token_ids) for pack in packs] == [30, 30]


def test_three_long_samples_give_two_ranks_equally_many_micro_batches():
    shares = Planner(mrope_positions, 100, ranks=2).plan([plain([index] * 90, [1]) for index in range(3)], range(3))
    assert sorted([len(pack.members) for pack in packs] for packs in shares) == [[1, 0], [1, 1]]


def test_ranks_get_nearly_equal_work():
    random = np.random.default_rng(0)
    batch = [
        plain([group] * 200, random.integers(0, 999, random.integers(20, 300))) for group in range(96) for _ in range(8)
    ]
    shares = Planner(mrope_positions, 8192, ranks=4).plan(batch, [index // 8 for index in range(len(batch))])
    loads = [sum(len(pack.token_ids) for pack in packs) for packs in shares]
    assert max(loads) < 1.03 * min(loads)
