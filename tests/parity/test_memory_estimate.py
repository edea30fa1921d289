"""The plan's estimate of memory, against what real ranks allocate."""

import pytest
import torch

from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.plan.activations import decoder_activations
from nemo_ext.plan.memory import estimate_memory
from tests.support.batches import plain
from tests.support.models import recipe_for
from tests.support.ranks import on_ranks


def storage_bytes(tensors, but_not=()):
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(
        size for address, size in sizes.items() if address not in {t.untyped_storage().data_ptr() for t in but_not}
    )


def allocations(trainer, worker):
    list(worker.optimizer.shards())
    weights = list(worker.stage.parameters())
    mine = {
        "weights": storage_bytes(weights),
        "gradients": storage_bytes(worker.optimizer.gradient_buffers()),
        "optimizer": storage_bytes(worker.optimizer.state_tensors(), but_not=weights),
    }
    everyone = [None] * worker.layout.ranks
    torch.distributed.all_gather_object(everyone, mine)
    return everyone


@pytest.mark.parametrize(
    "layout",
    [
        "model.dtype=float32",
        "parallel.tensor=2 model.freeze=[vision,router]",
        "parallel.expert=2",
        "parallel.pipeline=2 parallel.stage_layers=[3,1]",
        "parallel.tensor=2 parallel.expert=2 cluster.cpu_ranks=4",
    ],
)
def test_weights_gradients_and_optimizer_are_within_two_percent(layout, model):
    recipe = recipe_for(model.folder, "model.dtype=bfloat16", *layout.split())
    estimate = estimate_memory(recipe, model)
    for rank, measured in enumerate(on_ranks(recipe, allocations)):
        planned = estimate.stages[rank * estimate.layout.pipeline // estimate.layout.ranks]["train"]
        print(max(abs(planned[part] / size - 1) for part, size in measured.items()))
        assert {part: planned[part] for part in measured} == pytest.approx(measured, rel=0.02)


def saved_by_the_decoder(trainer, worker):
    saved, weights, (chunk,) = [], list(worker.stage.parameters()), worker.stage.chunks
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    )
    chunk.decoder.register_forward_pre_hook(lambda *_: hooks.__enter__())
    chunk.decoder.register_forward_hook(lambda *_: hooks.__exit__())
    answers = [plain(range(20, 276), range(30 + index, 63 + index)) for index in range(8)]
    metrics = trainer.train(worker.algorithm.annotate([TrajectoryGroup("", answers, list(range(8)))]), 0)
    return storage_bytes(saved, but_not=weights), metrics["train/computed_tokens"]


@pytest.mark.parametrize(
    "layout",
    [
        "model.dtype=float32",
        "model.dtype=bfloat16",
        "parallel.tensor=2 parallel.expert=2",
        "train.recompute=[attention]",
        "train.recompute=[attention,mlp]",
    ],
)
def test_the_activation_estimate_is_within_a_third_of_the_saved_tensors(layout, model):
    recipe = recipe_for(model.folder, "algorithm.group_size=8", *layout.split())
    measured, tokens = on_ranks(recipe, saved_by_the_decoder)
    planned = decoder_activations(recipe, model.shape, estimate_memory(recipe, model).layout, 0, tokens)
    print(f"estimate / measured = {planned / measured:.2f}")
    assert planned == pytest.approx(measured, rel=1 / 3)


@pytest.mark.parametrize("layout", ["model.dtype=bfloat16", "model.dtype=bfloat16 train.recompute=[attention]"])
def test_so_is_that_of_a_hybrid_but_for_the_cpus_own_recurrence(layout, tmp_path):
    write_demo_model(tmp_path, family="qwen3_5_moe")
    model, recipe = Pretrained(tmp_path), recipe_for(tmp_path, "algorithm.group_size=8", *layout.split())
    measured, tokens = on_ranks(recipe, saved_by_the_decoder, prepare=keep_only_what_flas_kernels_keep)
    planned = decoder_activations(recipe, model.shape, estimate_memory(recipe, model).layout, 0, tokens)
    print(f"estimate / measured = {planned / measured:.2f}")
    assert planned == pytest.approx(measured, rel=1 / 3)


def keep_only_what_flas_kernels_keep():
    """They keep their inputs, and compute the rest again."""
    from nemo_ext.models.kernels import delta_rule

    chunked = delta_rule.chunked

    def again(tokens, runs, states):
        def run(states, *parts):
            return chunked(delta_rule.DeltaRuleInputs(*parts), runs, states)

        return torch.utils.checkpoint.checkpoint(run, states, *tokens, use_reentrant=True)

    delta_rule.chunked = again
