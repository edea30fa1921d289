"""The weight table, and reading and writing model folders."""

import json
import math
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_ext.core.errors import UserError
from nemo_ext.models.folders import locate
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.models.tiny import write_tiny_model
from nemo_ext.models.writing import write_weights
from tests.support.models import assert_same_weights, edited_copy, stored_buckets, weights_in


def test_the_table_gives_the_released_30b_its_exact_names_and_shapes(qwen_dir):
    shapes = Pretrained(qwen_dir).tensor_shapes
    released = json.loads((qwen_dir.parent / "30B-A3B.tensor_shapes.json").read_text())
    counts = {"layers": 48, "blocks": 27, "deepstack_merger_list": 3}
    expected = {}
    for name, shape in released.items():
        repeated = re.search(r"(\w+)\.N\.", name)
        for index in range(counts[repeated[1]] if repeated else 1):
            expected[name.replace(".N.", f".{index}.")] = tuple(shape)
    assert shapes == expected
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (882, 31_070_754_032)


def test_streamed_shards_are_bounded_and_load_in_transformers(model, tmp_path):
    folder, weights = edited_copy(model.folder, tmp_path / "out"), weights_in(model.folder)
    buckets = list(stored_buckets(model, 100_000))
    assert max(bucket.size for bucket, _ in buckets) <= 100_000
    write_weights(folder, model, torch.float32, buckets, shard_bytes=10**6)
    sizes = [sum(tensor.nbytes for tensor in load_file(path).values()) for path in folder.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) <= 10**6
    state = transformers.AutoModelForImageTextToText.from_pretrained(folder).state_dict()
    assert_same_weights({name: model.as_in_table(name, tensor) for name, tensor in state.items()}, weights)


def test_broken_folders_are_refused_by_cause(model_dir, tmp_path):
    folder, weights = edited_copy(model_dir, tmp_path / "broken"), weights_in(model_dir)
    path = folder / "model.safetensors"
    with pytest.raises(UserError, match="has no weights"):
        WeightFiles(Pretrained(folder))
    path.write_bytes((model_dir / path.name).read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is missing or damaged"):
        WeightFiles(Pretrained(folder))
    save_file(weights | {"lm_head.weight": torch.zeros(3, 3)}, path)
    with pytest.raises(UserError, match=r"lm_head.weight is \[3, 3\]"):
        WeightFiles(Pretrained(folder))
    save_file({name: tensor for name, tensor in weights.items() if name != "lm_head.weight"}, path)
    with pytest.raises(UserError, match=r"lacks 1 tensors, such as lm_head\.weight"):
        WeightFiles(Pretrained(folder))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UserError, match=r"llama is not supported.*qwen3_vl_moe"):
        Pretrained(folder)
    with pytest.raises(UserError, match="does not exist"):
        locate(str(tmp_path / "absent"))


def test_a_tiny_model_never_overwrites_a_folder(model_dir):
    with pytest.raises(UserError, match="not an empty folder"):
        write_tiny_model(model_dir, like=model_dir)
