"""Imported once by the fork server, so that each rank starts in a moment."""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"

from nemo_ext.quiet import quiet_libraries

quiet_libraries()

import transformers.models.qwen2_vl.image_processing_qwen2_vl  # noqa: E402
import transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe  # noqa: E402, F401
