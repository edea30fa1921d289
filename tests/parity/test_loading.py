"""Loading a model's files into real ranks."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from nemo_ext.core.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from tests.support.models import assert_same_weights, edited_copy, recipe_for, weights_in
from tests.support.ranks import on_ranks, whole_tensors


def loaded(trainer, worker):
    return whole_tensors(worker)


def test_sharded_files_in_transformers_expert_layout_load_the_same(model_dir, tmp_path):
    folder = edited_copy(model_dir, tmp_path / "saved")
    transformers.AutoModelForImageTextToText.from_pretrained(model_dir).save_pretrained(folder, max_shard_size="1MB")
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert weights_in(folder)[name].shape != weights_in(model_dir)[name].shape
    recipe = recipe_for(folder, "parallel.tensor=2", "parallel.expert=2", "train.bucket_mb=0.01")
    assert_same_weights(on_ranks(recipe, loaded), weights_in(model_dir))


@pytest.mark.parametrize("width", [64, 128])
def test_square_experts_need_their_layout_stated(width, model_dir, tmp_path):
    model = Pretrained(edited_copy(model_dir, tmp_path / "square", moe_intermediate_size=width))
    released = {name: torch.randn(shape) for name, shape in model.tensor_shapes.items()}
    on_disk = {name: model.as_in_table(name, tensor).contiguous() for name, tensor in released.items()}
    save_file(on_disk, model.folder / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.expert_layout"):
        WeightFiles(model)
    assert_same_weights(on_ranks(recipe_for(model.folder, "model.expert_layout=transformers"), loaded), released)
