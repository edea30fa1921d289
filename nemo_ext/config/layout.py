"""Which ranks exist and what each holds, checked against the model before any worker starts."""

import math
from dataclasses import dataclass

from nemo_ext.config.schema import Recipe
from nemo_ext.config.shape import DecoderShape
from nemo_ext.core.errors import UserError

_WEIGHTS_SHARE = 0.6  # of vLLM's memory; the rest is for its cache
_FIRST_STAGE_IN_LAYERS = 0.5  # the work of the embedding and a frozen tower


@dataclass(frozen=True)
class Layout:
    """How the trainer's ranks divide the model, and how many engines generate."""

    ranks: int
    tensor: int
    expert: int
    stage_layers: tuple[int, ...]  # in each chunk, in the model's order; the stages hold the chunks in turn
    replicas: int = 0  # of the engine
    replica_ranks: int = 1
    context: int = 1
    virtual: int = 1  # chunks on each stage

    @property
    def pipeline(self) -> int:
        """The number of stages."""
        return len(self.stage_layers) // self.virtual

    def layers_on(self, stage: int) -> int:
        """In all of its chunks."""
        return sum(self.stage_layers[stage :: self.pipeline])

    def layer_numbers(self, stage: int) -> list[int]:
        """Which those are."""
        chunks = [chunk for chunk, layers in enumerate(self.stage_layers) for _ in range(layers)]
        return [layer for layer, chunk in enumerate(chunks) if chunk % self.pipeline == stage]

    @property
    def data(self) -> int:
        """How many copies of the model train side by side."""
        return self.ranks // (self.tensor * self.context * self.pipeline)

    def data_rank(self, rank: int) -> int:
        """Megatron numbers ranks by tensor, then context, then data, then pipeline."""
        return rank // (self.tensor * self.context) % self.data

    def __str__(self) -> str:
        text = f"TP{self.tensor} PP{self.pipeline} EP{self.expert} DP{self.data}"
        if self.context > 1:
            text += f" CP{self.context}"
        if self.virtual > 1:
            text += f" VP{self.virtual}"
        return text


def plan_layout(recipe: Recipe, shape: DecoderShape, with_engines: bool = True) -> Layout:
    """Raises UserError, naming the keys at fault, if the model cannot be divided as the recipe asks."""
    parallel, cluster = recipe.parallel, recipe.cluster
    for mixer in dict.fromkeys((shape.attention, *shape.mixers)):
        require_divisor(*mixer.divided_heads(parallel.tensor, parallel.context))
    for_experts = {
        "parallel.expert": parallel.expert > 1,
        "rollout.expert_parallel": recipe.rollout.expert_parallel and with_engines,
        "rollout.replay_routes": recipe.rollout.replay_routes and with_engines,
        "train.fuse_router": recipe.train.fuse_router,
        "train.recompute=[activation]": "train.recompute=[activation]" in recipe.transformer_engine_keys,
    }
    if not shape.experts and (keys := [key for key, is_set in for_experts.items() if is_set]):
        raise UserError(f"the model has no experts, so it cannot use {' or '.join(keys)}")
    require_divisor("parallel.expert", parallel.expert, shape.experts, "experts")
    # Attention and experts divide the same ranks of a stage in two different ways.
    fewest = parallel.pipeline * math.lcm(parallel.tensor * parallel.context, parallel.expert)
    if cluster.has_gpus:
        ranks, origin = cluster.nodes * cluster.gpus_per_node, "cluster.nodes x cluster.gpus_per_node"
        if recipe.engine and recipe.rollout.placement == "separate":
            if not 0 < recipe.rollout.gpus < ranks:
                raise UserError(f"rollout.placement=separate needs rollout.gpus between 1 and {ranks - 1}")
            ranks, origin = ranks - recipe.rollout.gpus, f"{origin} - rollout.gpus"
    else:
        ranks, origin = cluster.cpu_ranks or fewest, "cluster.cpu_ranks"
    if ranks % fewest:
        raise UserError(
            f"parallel.tensor={parallel.tensor}, parallel.context={parallel.context}, "
            f"parallel.pipeline={parallel.pipeline} and parallel.expert={parallel.expert} "
            f"need a multiple of {fewest} trainer ranks, but {origin} gives {ranks}"
        )
    virtual = _virtual_stages(recipe, shape)
    stages, replicas = (
        _stage_layers(recipe, shape, virtual),
        _replicas(recipe, shape, ranks) if with_engines else (0, 1),
    )
    return Layout(ranks, parallel.tensor, parallel.expert, stages, *replicas, parallel.context, virtual)


def _replicas(recipe: Recipe, shape: DecoderShape, trainer_ranks: int) -> tuple[int, int]:
    """How many engines there are, and the ranks of each."""
    rollout, cluster = recipe.rollout, recipe.cluster
    if recipe.engine is None:
        return 0, 1
    gpus = rollout.gpus if rollout.placement == "separate" else trainer_ranks
    tensor, copies = rollout.tensor or 1, rollout.data_parallel
    if rollout.tensor is None and recipe.engine == "vllm" and cluster.has_gpus:
        room = _WEIGHTS_SHARE * rollout.gpu_memory * cluster.gpu_memory_gb * 1e9
        weights = shape.parameters * recipe.model.dtype_bytes
        while weights / (tensor * copies) > room and gpus % (2 * tensor * copies) == 0:
            if any(mixer.engine_heads[0] % (2 * tensor) for mixer in shape.kinds):
                break
            tensor *= 2
    size, key = tensor * copies, "rollout.tensor" if copies == 1 else "rollout.tensor x rollout.data_parallel"
    if recipe.engine == "transformers" and size > 1:
        raise UserError(f"{key}={size} needs rollout.engine=vllm")
    for mixer in shape.kinds:
        require_divisor("rollout.tensor", tensor, *mixer.engine_heads)
    if recipe.engine == "vllm" and shape.state() and recipe.model.dtype != "bfloat16":
        raise UserError("vLLM runs this model's recurrent layers only with model.dtype=bfloat16")
    if rollout.expert_parallel:
        require_divisor(key, size, shape.experts, "experts")
    if not cluster.has_gpus:
        return rollout.replicas or 1, size
    if copies > 1 and cluster.gpus_per_node % tensor:
        raise UserError(f"with rollout.data_parallel, rollout.tensor={tensor} must be a whole part of a node")
    if gpus % size or max(size, cluster.gpus_per_node) % min(size, cluster.gpus_per_node):
        raise UserError(
            f"{key}={size} must divide the {gpus} GPUs that generate, "
            f"and be a whole part or a whole number of nodes of {cluster.gpus_per_node}"
        )
    if (rollout.replicas or 0) * size > gpus:
        raise UserError(f"rollout.replicas={rollout.replicas} x {key}={size} is over {gpus} GPUs")
    if recipe.uses_sleep_mode and rollout.replicas not in (None, gpus // size):
        # A bucket shared through CUDA IPC is freed only once an engine has opened it.
        raise UserError(f"colocated vLLM must use every GPU: set rollout.replicas={gpus // size}, or leave it out")
    return rollout.replicas or gpus // size, size


def require_divisor(key: str, value: int, total: int, things: str) -> None:
    """Raises UserError, listing the values that would work, unless `value` divides `total`."""
    if total % value:
        choices = ", ".join(str(size) for size in range(1, total + 1) if total % size == 0)
        raise UserError(f"{key}={value} does not divide the model's {total} {things}; use one of {choices}")


def _virtual_stages(recipe: Recipe, shape: DecoderShape) -> int:
    """`auto` is 2 where that costs next to no memory, and the recipe has not dealt the layers out itself."""
    parallel = recipe.parallel
    if parallel.virtual_stages != "auto":
        return parallel.virtual_stages
    is_free = recipe.train.recomputes_layers and not isinstance(parallel.stage_layers, list)
    has_layers = shape.layers >= 2 * parallel.pipeline * max(shape.deepstack_levels, 1)
    return 2 if parallel.pipeline > 1 and is_free and has_layers else 1


def _stage_layers(recipe: Recipe, shape: DecoderShape, virtual: int) -> tuple[int, ...]:
    parallel, given = recipe.parallel, recipe.parallel.stage_layers
    stages, key = parallel.pipeline * virtual, "parallel.pipeline"
    if virtual > 1:
        key += " x parallel.virtual_stages"
    most_stages = shape.layers - max(shape.deepstack_levels, 1) + 1
    if stages > most_stages:
        problem = f"{key}={stages} is too many stages for {shape.layers} layers"
        if shape.deepstack_levels > 1:
            problem += f", since the first must hold the {shape.deepstack_levels} that take DeepStack features"
        raise UserError(f"{problem}; use {key}={most_stages} or fewer")
    even = _spread(shape.layers, stages)
    if even[0] < shape.deepstack_levels:
        even = [shape.deepstack_levels, *_spread(shape.layers - shape.deepstack_levels, stages - 1)]
    if given is None:
        return tuple(even)
    if given == "balanced":
        return _balanced(shape, parallel.pipeline, stages)
    if len(given) != stages or sum(given) != shape.layers:
        raise UserError(
            f"parallel.stage_layers={given} must have {key}={stages} entries that add up to "
            f"{shape.layers} layers, such as {even}"
        )
    if given[0] < shape.deepstack_levels:
        raise UserError(
            f"parallel.stage_layers={given} gives the first stage fewer layers than the {shape.deepstack_levels} "
            f"that take DeepStack features; {even} works"
        )
    return tuple(given)


def _spread(layers: int, stages: int) -> list[int]:
    """Spare layers go to the middle, because the ends also hold the vision tower and the head."""
    counts = [layers // stages] * stages
    for stage in [*range(1, stages), 0][: layers % stages]:
        counts[stage] += 1
    return counts


def _balanced(shape: DecoderShape, stages: int, chunks: int) -> tuple[int, ...]:
    """Each layer in turn goes to the stage with the least work, and there to the chunk with the least."""
    counts = [max(shape.deepstack_levels, 1)] + [1] * (chunks - 1)
    besides = [0.0] * chunks
    besides[0] += _FIRST_STAGE_IN_LAYERS
    besides[-1] += shape.head_in_layers

    def work(chunk: int) -> tuple[float, float]:
        own_stage = slice(chunk % stages, None, stages)
        return sum(counts[own_stage]) + sum(besides[own_stage]), counts[chunk] + besides[chunk]

    while sum(counts) < shape.layers:
        counts[min(range(chunks), key=work)] += 1
    return tuple(counts)
