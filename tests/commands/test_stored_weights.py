"""`eval` and `generate` start no trainer, so their engines read models and checkpoints themselves."""

import json

import pytest
import torch

from nemo_ext.inference.transformers_engine import TransformersEngine
from nemo_ext.run.checkpoints.stored_weights import StoredWeights
from nemo_ext.transfer import reading
from nemo_ext.transfer.blocks import Block
from tests.support.command import nemo_ext
from tests.support.models import engine_settings, recipe_for, weights_in
from tests.support.refit import refit
from tests.support.without_ray import quick_nemo_ext

SETTINGS = "data.train=rows.jsonl data.validation=rows.jsonl rewards=[nemo_ext.demo.rewards:arbitrary] run.steps=2 "
SETTINGS += "algorithm.prompts_per_step=2 rollout.max_new_tokens=8 train.warmup_steps=0 monitor.tensorboard=false "


@pytest.fixture(scope="module", params=["model.lora.rank=0", "model.lora.rank=4 model.dtype=bfloat16"])
def trained(request, model_dir, tmp_path_factory):
    """A folder with a finished run in `run/`, and the settings that it was trained with."""
    folder, settings = tmp_path_factory.mktemp("trained"), f"model.path={model_dir} run.dir=run {request.param}"
    rows = [json.dumps({"problem": f"What is {index}?", "answer": "This."}) for index in range(4)]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    quick_nemo_ext("train", "tiny-grpo", *(SETTINGS + settings).split(), cwd=folder)
    return folder, request.param.split()


def test_a_checkpoint_gives_the_engine_the_very_weights_of_the_export(trained, model, monkeypatch):
    folder, settings = trained
    recipe = recipe_for(model.folder, *settings)
    read, refitted, untrained = (TransformersEngine(engine_settings(recipe)) for _ in range(3))
    monkeypatch.setattr(reading, "_MOST_ELEMENTS", 5000)  # so that large tensors are read in several parts
    read.read_weights(StoredWeights(recipe.model, folder / "run/checkpoints/step-000002"))
    untrained.read_weights(StoredWeights(recipe.model, None))
    refit(refitted, recipe, weights_in(folder / "run/hf"))

    expected = refitted._model.state_dict()
    torch.testing.assert_close(read._model.state_dict(), expected, atol=0, rtol=0)
    assert not all(tensor.equal(expected[name]) for name, tensor in untrained._model.state_dict().items())


def test_a_shard_of_an_expert_tensor_is_that_part_of_the_whole(trained, model):
    folder, settings = trained
    read = StoredWeights(recipe_for(model.folder, *settings).model, folder / "run/checkpoints/step-000002").open()
    name = min(model.expert_tensors)
    whole = weights_in(folder / "run/hf")[name].mT
    assert read(Block(name, (1, 4, 8), (2, 6, 10))).equal(whole[1:3, 4:10, 8:18])


@pytest.mark.parametrize("trained", ["model.lora.rank=0"], indirect=True)
def test_eval_starts_engines_and_no_trainer(trained, model_dir):
    folder, settings = trained
    program = (
        "from nemo_ext.runtime.actors import Actor; from nemo_ext.cli import main; create = Actor.create; "
        "Actor.create = lambda self, *args: print('started', self.name) or create(self, *args); main()"
    )
    arguments = [*SETTINGS.split(), f"model.path={model_dir}", *settings, "--checkpoint", "run", "run.dir=eval"]
    output = nemo_ext("eval", "tiny-grpo", *arguments, cwd=folder, python=("-c", program))
    assert [line for line in output.splitlines() if line.startswith("started")] == ["started engine 0"]
