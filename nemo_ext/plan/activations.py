"""What a micro-batch keeps for its backward pass, counted from the operations in a layer."""

import math
from collections.abc import Collection
from dataclasses import replace
from statistics import fmean

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.config.shape import DecoderShape
from nemo_ext.models.kernels.logprobs import SLICE_LOGITS
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.context import row_multiple

TRIPS_OF_AN_ACTIVATION = 3  # assumed, through memory in a forward pass: it is written, read, and often copied
_GEMM_WORKSPACES = 5 * 33 * 2**20  # Transformer Engine's: one for each of four streams, and its default one


def layer_activations(shape: DecoderShape, size: int, key_repeats: float, recomputed: Collection[str] = ()) -> float:
    """Bytes for each token in the average decoder layer, over all tensor-parallel ranks together."""
    norms = 2 * 3 * shape.hidden  # each one's input, normalised input and output
    mixing = fmean(mixer.activations(key_repeats, "attention" in recomputed) for mixer in shape.mixers)
    if "mlp" in recomputed:
        return size * (norms + mixing)
    widths = 4 if "activation" in recomputed else 5
    mlp = shape.top_k * (2 * shape.hidden + widths * shape.mlp_width) if shape.experts else 4 * shape.mlp_width
    if shape.shared_expert_width:
        mlp += shape.hidden + 4 * shape.shared_expert_width
    return size * (norms + mixing + mlp) + 4 * 2 * shape.experts


def _one_layer(
    recipe: Recipe, shape: DecoderShape, layout: Layout, tokens: int, recomputed: Collection[str] = ()
) -> float:
    """The largest."""
    # Every answer gathers its prompt's keys again. At worst, the answers are very short.
    key_repeats = recipe.algorithm.answers if recipe.train.share_prefix else 1
    key_repeats += row_multiple(1, layout.context) - 1  # and so does each block of a context-parallel shard
    alone = [replace(shape, mixers=(mixer,)) for mixer in shape.kinds]
    per_token = max(layer_activations(each, recipe.model.dtype_bytes, key_repeats, recomputed) for each in alone)
    return per_token * _own_tokens(layout, tokens)


def layers_in_flight(layout: Layout, stage: int) -> int:
    """The most passes through a layer whose backward pass is still to come."""
    later_stages = layout.pipeline - stage - 1
    if layout.virtual == 1:
        return layout.stage_layers[stage] * (later_stages + 1)
    chunks = 2 * later_stages + (layout.virtual - 1) * layout.pipeline + 1
    return chunks * max(layout.stage_layers[stage :: layout.pipeline])


def _own_tokens(layout: Layout, tokens: int) -> float:
    return tokens / (layout.tensor * layout.context)


def decoder_activations(recipe: Recipe, shape: DecoderShape, layout: Layout, stage: int, tokens: int) -> int:
    """What a stage's layers keep, over all of its micro-batches in flight."""
    layers, recompute = layers_in_flight(layout, stage), recipe.train.recompute
    if recompute is True:
        return round(layers * recipe.model.dtype_bytes * shape.hidden * _own_tokens(layout, tokens))
    return round(layers * _one_layer(recipe, shape, layout, tokens, recompute or ()))


def working_memory(recipe: Recipe, model: Pretrained, layout: Layout, stage: int, tokens: int) -> int:
    """What comes and goes on top of that. The tower, a recomputed layer and the head never work at the same time."""
    needs = [0.0]
    if recipe.train.recompute:
        needs.append(2 * _one_layer(recipe, model.shape, layout, tokens))  # its activations, and their gradients
    if stage == 0:
        passes = 1 if "vision" in recipe.model.frozen else 2
        vision = model.family.vision_shape
        per_token = (
            passes * vision.patches_per_token * tower_layer_bytes(recipe, model) + 4 * 2 * 3 * vision.pixels_per_token
        )
        needs.append(per_token * _own_image_tokens(recipe, model, layout, tokens))
    if stage == layout.pipeline - 1:
        needs.append(head_workspace(recipe, model.shape, layout, tokens // layout.context))
    return math.ceil(max(needs))


def leftovers(recipe: Recipe, shape: DecoderShape, layout: Layout, stage: int, tokens: int) -> int:
    """What stays on a GPU between passes, even when the trainer is parked."""
    # Each layer holds on to its last routing: a mask, a map of two int32 for each expert, and the replayed experts.
    routing = layout.layers_on(stage) * (9 * shape.experts + 4 + 8 * shape.top_k) * bool(shape.experts)
    stage_input = layout.virtual * 2 * recipe.model.dtype_bytes * shape.hidden  # and its gradient
    return math.ceil(_GEMM_WORKSPACES + (routing + stage_input) * _own_tokens(layout, tokens))


def head_workspace(recipe: Recipe, shape: DecoderShape, layout: Layout, tokens: int) -> int:
    """A slice of the logits, the weight's gradient, and the hidden states with theirs."""
    rows, size = shape.padded_vocab(layout.tensor) // layout.tensor, recipe.model.dtype_bytes
    logits = min(SLICE_LOGITS["cuda" if recipe.cluster.has_gpus else "cpu"], tokens * rows)
    copies = size if recipe.kernels == "triton" else 3 * 4
    return copies * logits + size * rows * shape.hidden + (4 + 4 * size) * tokens * shape.hidden


def vision_activations(recipe: Recipe, model: Pretrained, layout: Layout, tokens: int) -> int:
    """What the first stage keeps of its images, for micro-batches that are all images."""
    if not model.family.vision_shape.layers:
        return 0
    vision, size, levels = model.family.vision_shape, recipe.model.dtype_bytes, 1 + model.shape.deepstack_levels
    if "vision" in recipe.model.frozen:
        per_patch = 3 * size * vision.hidden * levels  # the projectors' alone
    else:
        per_layer = size * vision.hidden if recipe.train.recomputes("vision") else tower_layer_bytes(recipe, model)
        per_patch = vision.layers * per_layer
    ranks, own = layout.tensor * layout.context, _own_image_tokens(recipe, model, layout, tokens)
    feature = size * model.shape.hidden * levels
    each_in_flight = own * vision.patches_per_token * per_patch + feature * _own_tokens(layout, tokens)
    gathered = ranks * own * feature if ranks > 1 else 0
    in_flight = layout.pipeline * min(layout.virtual, 2)
    return math.ceil(in_flight * each_in_flight + gathered)


def tower_layer_bytes(recipe: Recipe, model: Pretrained) -> int:
    """What one layer of the tower keeps for each patch."""
    vision = model.family.vision_shape
    return recipe.model.dtype_bytes * (10 * vision.hidden + 2 * vision.mlp_width)


def _own_image_tokens(recipe: Recipe, model: Pretrained, layout: Layout, tokens: int) -> float:
    """Images, and a video's pairs of frames, are dealt out whole, so a rank may get one above its share."""
    largest = max(map(model.family.vision_shape.tokens_of, (recipe.data.max_pixels, recipe.data.frame_pixels)))
    return min(tokens, _own_tokens(layout, tokens) + largest)
