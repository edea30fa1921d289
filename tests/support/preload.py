"""Imports the slow libraries once in the tests' fork server, so that each process forked from it starts quickly."""

import importlib.util
import os

from nemo_ext.system.quiet import quiet_libraries

os.environ.update(TORCHDYNAMO_DISABLE="1", TRITON_INTERPRET="1")
quiet_libraries()
for name in (
    "tests.support.site.sitecustomize",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",
    "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe",
    "nemo_ext.trainer.megatron_rank",
    "nemo_ext.commands.rehearse",
    "nemo_ext.inference.transformers_engine",
    "tests.support.ranks",
    "pytest",
):
    importlib.import_module(name)
if importlib.util.find_spec("transformer_engine"):
    importlib.import_module("nemo_ext.bridge")
