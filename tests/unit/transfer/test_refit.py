"""The refit's plan, its checksums and its transports, between ranks that are threads."""

import inspect
import os
import queue
from collections import defaultdict
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nemo_ext.core.errors import RunError
from nemo_ext.inference.vllm_shards import VllmShard
from nemo_ext.transfer import relay
from nemo_ext.transfer.blocks import Block, NeededBlock
from nemo_ext.transfer.messages import BlockCopy, Checksummer, Message
from nemo_ext.transfer.receiving import Receiver
from nemo_ext.transfer.schedule import plan_refit
from nemo_ext.transfer.sending import Sender
from tests.support.refit import CPU, connection_for, cut, shards_of, together
from tests.support.vllm_calls import in_a_fresh_process


def held_by_ranks(tensors, stages, split, copies, axis):
    """Returns the blocks that each trainer rank holds.

    The stages take the tensors in turn. A stage cuts each along `axis` into `split` parts, and `copies` ranks hold each
    part.
    """
    held = [{} for _ in range(stages * split * copies)]
    for number, (name, tensor) in enumerate(tensors.items()):
        parts = cut(Block.whole(name, tensor.shape), axis, split)
        for place in range(split * copies):
            held[number % stages * split * copies + place][parts[place % split]] = True
    return held


class Reading:
    """A `WeightSource` that refuses what its rank does not hold."""

    def __init__(self, tensors, held):
        self._tensors, self._held = tensors, held

    def write(self, block, held, out):
        assert held in self._held and block.overlap(held) == block
        whole = self._tensors[block.tensor]
        out.copy_(whole[block.within(Block.whole("", whole.shape))])


def refit_in_threads(tensors, held, replicas, stages, bucket_bytes, transport="host"):
    """Refits the shards twice with different values, checks them, and returns the bytes that each engine rank got."""
    shards = [shard for replica in replicas for shard in replica]
    needed_blocks = [shard.needed_blocks for shard in replicas[0]]
    connection, _store = connection_for(
        held, needed_blocks, torch.float32, bucket_bytes, transport, stages, len(replicas)
    )
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        sides = together(
            *(partial(Receiver, connection, rank, CPU, shard) for rank, shard in enumerate(shards)),
            *(partial(Sender, connection, rank, CPU, Reading(tensors, own)) for rank, own in enumerate(held)),
        )
    receivers, senders = sides[: len(shards)], sides[len(shards) :]
    for _ in range(2):
        for tensor in tensors.values():
            tensor.normal_()
        for shard in shards:
            shard.finished.clear()
        calls = [each.receive for each in receivers] + [each.send for each in senders]
        received = together(*(partial(call, False) for call in calls))[: len(shards)]
        for shard in shards:
            shard.assert_holds(tensors)
            assert shard.finished == shards[0].finished and sorted(shard.finished) == sorted(tensors)
    return received


def some_tensors():
    return {
        name: torch.empty(shape) for name, shape in {"a": (8, 12, 20), "b": (7,), "c": (24, 36), "d": (4, 4)}.items()
    }


@settings(max_examples=15)
@given(
    trainer=st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 4]), st.integers(1, 2), st.integers(0, 1)),
    engine=st.tuples(st.integers(1, 3), st.integers(0, 2)),
    replicas=st.integers(1, 2),
    bucket_bytes=st.sampled_from([64, 3000, 10**6]),
)
def test_every_shard_gets_exactly_its_values_from_any_layout(trainer, engine, replicas, bucket_bytes):
    tensors = some_tensors()
    engines = [shards_of(tensors, *engine) for _ in range(replicas)]
    refit_in_threads(tensors, held_by_ranks(tensors, *trainer), engines, trainer[0], bucket_bytes)


def test_the_235bs_rounds_are_bounded_and_keep_every_stage_and_sender_busy():
    tensors = {str(layer): torch.empty(128, 3072, 4096, device="meta") for layer in range(16)}
    held = held_by_ranks(tensors, stages=8, split=16, copies=2, axis=0)
    needed_blocks = [shard.needed_blocks for shard in shards_of_meta(tensors, 16)]
    schedule = plan_refit(held, needed_blocks, 8, torch.bfloat16, 2**29)
    connection, _ = connection_for(held, needed_blocks, torch.bfloat16, 2**29, "ipc", stages=8, replicas=16)
    copies = [copy for one_round in schedule.whole for message in one_round.messages for copy in message.copies]
    assert sum(copy.block.elements for copy in copies) == sum(tensor.numel() for tensor in tensors.values())
    for one_round in schedule.whole:
        sent = defaultdict(int)
        for message in one_round.messages:
            for rank in message.sources:
                sent[rank] += message.size * bool(connection.destinations(message, rank))
        assert len(sent) == 256 and 0 < min(sent.values()) <= max(sent.values()) <= 2**28
        assert max(sum(message.size for message in one_round.to_shard(shard)) for shard in range(16)) <= 2**28


def shards_of_meta(tensors, count):
    with torch.device("meta"):
        return shards_of(tensors, count, axis=1)


def test_a_block_that_no_rank_holds_is_named():
    tensors = some_tensors()
    held = held_by_ranks(tensors, 1, 2, 1, 0)
    del held[1][Block("c", (12, 0), (12, 36))]
    with pytest.raises(RunError, match="hold 432 of the 864 elements of c"):
        plan_refit(held, [shard.needed_blocks for shard in shards_of(tensors, 1, 0)], 1, torch.float32, 1000)


@given(st.integers(0, 511), st.integers(0, 511), st.integers(0, 63))
@example(1, 2, 0)  # two words in one row of the checksum's table
@example(1, 129, 0)  # two words in one column
def test_the_checksum_shows_a_flipped_bit_moved_words_and_stale_bytes(first, second, bit):
    block = Block.whole("a", (1024,))
    message, other = (Message.of(number, (0,), 0, [BlockCopy(block, block, 0)], torch.float32) for number in (1, 2))
    checksummer, generator = Checksummer(message.size, CPU), torch.Generator().manual_seed(first)
    data = torch.randint(256, (message.size,), generator=generator, dtype=torch.uint8)
    checksummer.close(message, data)
    assert checksummer.is_intact(message, data) and not checksummer.is_intact(other, data)
    flipped, moved = data.clone(), data.clone()
    flipped[8 * first + bit // 8] ^= 1 << bit % 8
    moved.view(torch.int64)[[first, second]] = data.view(torch.int64)[[second, first]]
    assert not checksummer.is_intact(message, flipped) and checksummer.is_intact(message, moved) == (first == second)
    checksummer.next_refit()
    assert not checksummer.is_intact(message, data)


def over_a_pretend_nccl():
    """Refits over a fake of vLLM's NCCL communicator, and returns the bytes received by each rank and sent in all.

    The fake has the real one's signatures. As in NCCL, a pair's messages are matched only by their order.
    """
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.distributed.weight_transfer import nccl_common
    from vllm.utils import torch_utils

    lines = {(source, target): queue.Queue() for source in range(8) for target in range(8)}
    sent = []

    def communicator(master_address, master_port, rank, world_size, device):
        def send(tensor, peer, stream):
            sent.append(tensor.nbytes)
            lines[rank, peer].put(tensor.clone())

        assert world_size == 8
        assert torch_utils.current_stream() is torch.cuda.current_stream()  # the real one's warm-up asks for it
        pretend = mock.create_autospec(PyNcclCommunicator, instance=True)
        pretend.disabled = False
        pretend.send.side_effect = send
        pretend.recv.side_effect = lambda tensor, peer, stream: tensor.copy_(lines[peer, rank].get(timeout=20))
        return pretend

    real = nccl_common.stateless_init_process_group
    assert list(inspect.signature(real).parameters) == list(inspect.signature(communicator).parameters)
    tensors = some_tensors()
    with (
        mock.patch.object(nccl_common, real.__name__, communicator),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch.object(torch_utils, "prev_set_stream"),
    ):
        replicas = [shards_of(tensors, 2, 1) for _ in range(2)]
        return refit_in_threads(tensors, held_by_ranks(tensors, 2, 2, 1, 0), replicas, 2, 3000, "nccl"), sum(sent)


def test_the_nccl_transport_fits_vllms_communicator():
    with in_a_fresh_process() as run:
        received, sent = run(over_a_pretend_nccl)
    assert len(received) == 4 and sent == 2 * sum(received) > 0  # there are two refits


def test_the_relays_arguments_fit_torchs():
    assert list(inspect.signature(relay.rebuild_cuda_tensor).parameters)[relay._DEVICE_ARGUMENT] == "storage_device"


def problem_with(load):
    """Returns the blocks that `VllmShard` needs, or its error, for a model whose loader is `_LOADERS[load]`."""
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    model = torch.nn.Sequential(torch.nn.Linear(4, 6, bias=False))
    model.load_weights = lambda tensors: _LOADERS[load](model[0].weight.data, dict(tensors)["w"])
    record_metadata_for_reloading(model)
    try:
        return VllmShard(model, {"w": (12, 4)}, frozenset(), torch.float32).needed_blocks
    except RunError as error:
        return str(error)


_LOADERS = {
    "half": lambda parameter, tensor: parameter.copy_(tensor[6:]),
    "too little": lambda parameter, tensor: parameter[1:].copy_(tensor[:5]),
    "scaled": lambda parameter, tensor: parameter.copy_(2 * tensor[6:]),
    "interleaved": lambda parameter, tensor: parameter.copy_(tensor[::2]),
}


def test_a_vllm_loader_that_a_refit_cannot_repeat_is_refused():
    with in_a_fresh_process() as run:
        assert run(problem_with, "half") == [NeededBlock(Block("w", (6, 0), (6, 4)), "0")]
        assert "only 20 of the 24 elements of 0.weight" in run(problem_with, "too little")
        assert "computes 0.weight as it loads" in run(problem_with, "scaled")
        assert "rearranges w" in run(problem_with, "interleaved")
