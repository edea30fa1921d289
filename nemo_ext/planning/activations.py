"""What a micro-batch keeps for its backward pass, counted from the operations in a layer."""

import math

from nemo_ext.config.layout import DecoderShape, Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.pretrained import Pretrained

_HEAD_CHUNK_BYTES = 3 * 4 * 2**27


def layer_activations(shape: DecoderShape, size: int, key_repeats: float) -> float:
    """Bytes for each token in one decoder layer, over all tensor-parallel ranks together."""
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    norms = 2 * 3 * shape.hidden  # each one's input, normalised input and output
    attention = (queries + 2 * keys) + (queries + keys) + 2 * queries + 2 * keys * key_repeats
    experts = shape.top_k * (2 * shape.hidden + 5 * shape.expert_width)
    return size * (norms + attention + experts) + 4 * 2 * shape.experts


def decoder_activations(recipe: Recipe, shape: DecoderShape, layout: Layout, stage: int, tokens: int) -> int:
    size, algorithm = recipe.model.dtype_bytes, recipe.algorithm
    # Every answer gathers its prompt's keys again. At worst, the answers are very short.
    key_repeats = algorithm.answers if recipe.train.share_prefix else 1
    layer = layer_activations(shape, size, key_repeats)
    layers_in_flight = layout.stage_layers[stage] * (layout.pipeline - stage)
    kept = layers_in_flight * size * shape.hidden + 2 * layer if recipe.train.recompute else layers_in_flight * layer
    return round(kept * tokens / layout.tensor)


def head_workspace(recipe: Recipe, shape: DecoderShape, layout: Layout, tokens: int) -> int:
    rows = shape.padded_vocab(layout.tensor) // layout.tensor
    logits = min(_HEAD_CHUNK_BYTES, 3 * 4 * tokens * rows)
    return (
        logits
        + (4 + 2 * recipe.model.dtype_bytes) * rows * shape.hidden
        + 4 * tokens * shape.hidden * recipe.model.dtype_bytes
    )


def vision_activations(recipe: Recipe, model: Pretrained, layout: Layout, tokens: int) -> int:
    """For a micro-batch that is all images. Every tensor-parallel rank encodes all of them."""
    vision, size = model.family.vision_shape, recipe.model.dtype_bytes
    layer = size * (10 * vision.hidden + 2 * vision.mlp_width)
    if "vision" in recipe.model.freeze:
        kept = 3 * size * vision.hidden * (1 + model.shape.deepstack_levels)  # the projectors' alone
    else:
        kept = vision.layers * (size * vision.hidden if recipe.train.recompute else layer)
    pixels = 4 * 2 * 3 * vision.pixels_per_token
    return math.ceil(tokens * (vision.patches_per_token * (layout.pipeline * kept + layer) + pixels))
