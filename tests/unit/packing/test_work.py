"""The balance of context-parallel shards, the prefetching of rows, and the count of floating-point operations."""

import threading
from unittest import mock

import numpy as np
import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.stream import Stream
from nemo_ext.models.flops import FlopCounter
from nemo_ext.packing.context import context_shard, keys_per_token, length_multiple
from nemo_ext.packing.planner import Planner
from tests.support.batches import answered, noise, plain, prompt, write_rows
from tests.support.reference import Reference


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("answers", [[5000], [300, 9000, 40, 2500, 700, 700, 3, 1200]])
def test_context_shards_cover_the_tree_and_are_balanced(ranks, answers, model):
    batch = [plain(range(6000), range(index, index + size)) for index, size in enumerate(answers)]
    [[pack]] = Planner(model.family.positions, 10**5, multiple=length_multiple(2, ranks)).plan(batch, [0] * len(batch))
    shards, places = zip(*(context_shard(pack, rank, ranks) for rank in range(ranks)), strict=True)
    work = [keys_per_token(shard).sum() for shard in shards]
    assert sum(work) == keys_per_token(pack).sum() and max(work) < 1.05 * np.mean(work)
    assert np.array_equal(np.sort(np.concatenate(places)), np.arange(len(pack.target_ids)))
    positions = np.concatenate([shard.positions[0] for shard in shards])
    for shard in shards:  # each piece sees one token at each earlier position
        assert np.array_equal(positions[shard.key_rows], np.concatenate([np.arange(n) for n in shard.key_lengths]))


def test_the_next_batch_is_decoded_ahead_and_a_bad_row_is_reported_when_it_is_due(model, tmp_path):
    noise(64, 64).save(tmp_path / "a.png")
    rows = [{"problem": f"{index}", "images": ["gone.png" if index == 5 else "a.png"]} for index in range(8)]
    dataset = Dataset(str(write_rows(tmp_path / "rows.jsonl", rows)), RowEncoder(Data(), model.chat, as_prompts=True))
    usable, started = dataset.usable, [threading.Event() for _ in rows]

    def watched(index):
        started[index].set()
        return usable(index)

    dataset.usable = mock.Mock(side_effect=watched)
    stream = Stream(dataset, 0, shuffle=False)
    assert [example.index for example in stream.take(3)] == [0, 1, 2] and started[5].wait(30)
    assert stream.state_dict()["positions"] == [3]
    with pytest.raises(UserError, match=r"row 6: the image gone\.png"):
        stream.take(3)
    assert sorted(call.args[0] for call in dataset.usable.call_args_list) == list(range(7))  # each once, and one ahead


def test_counted_operations_equal_torchs_count_for_transformers(model):
    answer = answered(prompt(model, "<image>Why?", noise(256, 192)), range(40, 140))
    [[pack]] = Planner(model.family.positions, 1000).plan([answer], [0])
    reference, shape, tokens = Reference(model.folder), model.shape, len(answer)
    reference.model.set_experts_implementation("eager")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        reference.logprobs(answer).sum().backward()
    # transformers also computes the masked half of attention. Pixels need no gradient.
    wasted = 6 * shape.layers * shape.hidden * tokens**2
    pixels = 2 * 48 * 4 * reference.model.model.visual.patch_embed.proj.weight.numel()
    counted = FlopCounter(model, frozen=(), caches_tower_output=False).update(pack)
    assert counted == pytest.approx(counter.get_total_flops() - wasted + pixels, rel=0.01)
