"""Imports the slow libraries once in the tests' fork server, so that each process forked from it starts quickly."""

import gc
import importlib
import os
import sys

from nemo_ext.config.requirements import installed_version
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
if installed_version("megatron-bridge") and "megatron.bridge" not in sys.modules:  # a bare GPU's rehearsal blocks it
    importlib.import_module("nemo_ext.bridge")
gc.freeze()  # otherwise each forked process would walk and copy all these modules' objects
