"""What a micro-batch keeps for its backward pass, counted from the operations in a layer."""

import math

from nemo_ext.config.layout import DecoderShape, Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.kernels.logprobs import SLICE_LOGITS
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.context import row_multiple


def layer_activations(shape: DecoderShape, size: int, key_repeats: float) -> float:
    """Bytes for each token in one decoder layer, over all tensor-parallel ranks together."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    norms = 2 * 3 * shape.hidden  # each one's input, normalised input and output
    attention = (queries + 2 * keys) + (queries + keys) * shape.has_qk_norm + 2 * queries + 2 * keys * key_repeats
    mlp = shape.top_k * (2 * shape.hidden + 5 * shape.mlp_width) if shape.experts else 4 * shape.mlp_width
    return size * (norms + attention + mlp) + 4 * 2 * shape.experts


def decoder_activations(recipe: Recipe, shape: DecoderShape, layout: Layout, stage: int, tokens: int) -> int:
    size, algorithm = recipe.model.dtype_bytes, recipe.algorithm
    # Every answer gathers its prompt's keys again. At worst, the answers are very short.
    key_repeats = algorithm.answers if recipe.train.share_prefix else 1
    key_repeats += row_multiple(1, layout.context) - 1  # and so does each block of a context-parallel shard
    layer = layer_activations(shape, size, key_repeats)
    layers_in_flight = layout.stage_layers[stage] * (layout.pipeline - stage)
    kept = layers_in_flight * size * shape.hidden + 2 * layer if recipe.train.recompute else layers_in_flight * layer
    return round(kept * tokens / (layout.tensor * layout.context))


def head_workspace(recipe: Recipe, shape: DecoderShape, layout: Layout, tokens: int) -> int:
    rows, size = shape.padded_vocab(layout.tensor) // layout.tensor, recipe.model.dtype_bytes
    logits = min(SLICE_LOGITS["cuda" if recipe.cluster.has_gpus else "cpu"], tokens * rows)
    copies = size if recipe.kernels == "triton" else 3 * 4
    return copies * logits + size * rows * shape.hidden + (4 + 4 * size) * tokens * shape.hidden


def vision_activations(recipe: Recipe, model: Pretrained, layout: Layout, tokens: int) -> int:
    """For a micro-batch that is all images. They are dealt out whole, so a rank may get one above its share."""
    vision, size = model.family.vision_shape, recipe.model.dtype_bytes
    layer = size * (10 * vision.hidden + 2 * vision.mlp_width)
    if "vision" in recipe.model.frozen:
        kept = 3 * size * vision.hidden * (1 + model.shape.deepstack_levels)  # the projectors' alone
    else:
        kept = vision.layers * (size * vision.hidden if recipe.train.recompute else layer)
    pixels = 4 * 2 * 3 * vision.pixels_per_token
    ranks, largest = layout.tensor * layout.context, (recipe.data.max_pixels or math.inf) / vision.pixels_per_token
    own = min(tokens, tokens / ranks + largest * (ranks > 1))
    gathered = (ranks > 1) * ranks * own * size * model.shape.hidden * (1 + model.shape.deepstack_levels)
    return math.ceil(gathered + own * (vision.patches_per_token * (layout.pipeline * kept + layer) + pixels))
