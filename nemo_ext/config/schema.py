"""Every recipe key, with its type, default and meaning. docs/recipe-keys.md is generated from these classes."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import field_validator as check_key
from pydantic import model_validator as check_section

from nemo_ext.config.algorithm import Algorithm
from nemo_ext.config.section import Fraction, Section
from nemo_ext.config.tools import Tools

# A bare {} counts too, but not the one in \boxed{}.
QUESTION_SLOT = re.compile(r"\{question\}|(?<!\w)\{\}")


class Run(Section):
    dir: str = Field(min_length=1)
    """The run folder. Recipes that leave it out use `runs/<recipe name>`."""
    steps: NonNegativeInt = 100
    """Batches to train on."""
    epochs: PositiveFloat | None = None
    """End sooner, once this many times the data's rows have been drawn."""
    seed: NonNegativeInt = 0
    """Decides the data order and every sampled token."""


class Lora(Section):
    rank: NonNegativeInt = 0
    """Above 0, only adapters of this rank train."""
    alpha: PositiveFloat = 32
    """An adapter's product is scaled by this over the rank."""
    targets: list[Literal["attention", "mlp"]] = Field(default=["attention", "mlp"], min_length=1)
    """The decoder's matrices that get adapters. `mlp` includes each expert."""


class Model(Section):
    path: str = Field(min_length=1)
    """A Hugging Face folder or hub name."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Weights and activations. Gradients and master weights are always fp32."""
    freeze: list[Literal["vision", "projector", "router"]] = []
    """Parts that do not train."""
    lora: Lora = Lora()
    keep_tower_output: bool = False
    """Keep a frozen tower's output for every image on the host, for the whole run. For small datasets."""
    expert_layout: Literal["released", "transformers"] | None = None
    """How the checkpoint stores experts. Needed only when their matrices are square."""
    provider: Literal["direct", "bridge"] = "direct"
    """Build the model directly on Megatron-Core, or through our Megatron-Bridge provider."""
    layers: Literal["auto", "transformer_engine", "local"] = "auto"
    """Megatron's layer spec. `auto` takes Transformer Engine's on GPUs where it is installed."""

    @check_section(mode="after")
    def _only_a_frozen_tower_is_kept(self) -> Self:
        if self.keep_tower_output and "vision" not in self.frozen:
            raise ValueError("keep_tower_output needs vision in model.freeze, or LoRA")
        return self

    @property
    def frozen(self) -> set[str]:
        return {"vision", "projector", "router", "decoder"} if self.lora.rank else set(self.freeze)

    @property
    def dtype_bytes(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4


class Columns(Section):
    prompt: str | None = None
    """The column with the question or the messages, where it is not found by itself. A dot reaches into an object."""
    answer: str | None = None
    """The column with the answer."""
    images: str | None = None
    """The column with the image or images."""


class Source(Section):
    path: str = Field(min_length=1)
    weight: PositiveFloat | None = None
    name: str | None = None
    image_dir: str | None = None
    columns: Columns | None = None

    @check_section(mode="before")
    @classmethod
    def _from_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


type Sources = str | list[Source]


def as_sources(sources: Sources | None) -> list[Source]:
    return [Source(path=sources)] if isinstance(sources, str) else sources or []


class Data(Section):
    train: Sources | None = Field(default=None, min_length=1)
    """A file, glob, folder or `hub/name@split`; or a list of `{path, weight, name, image_dir, columns}`."""
    validation: Sources | None = Field(default=None, min_length=1)
    """Held-out rows, named likewise. Without them, nothing is validated."""
    trajectories: str | None = None
    """JSONL groups that were collected elsewhere, to train on in place of generating."""
    allow_training_without_logprobs: bool = False
    """In those, also train on plain assistant messages."""
    columns: Columns = Columns()
    on_bad_row: Literal["stop", "skip"] = "stop"
    """What a malformed row does. Skipped rows are named and counted."""
    allow_urls: bool = False
    """Fetch images that rows give as http or https addresses."""
    image_dir: str | None = None
    """Where relative image paths start. By default the file's folder, its parent, then `png/` and `images/`."""
    system_prompt: str | None = None
    """Added to rows that have no system message."""
    prompt_template: str | None = None
    """Wraps the first user message, which takes the place of `{question}`."""
    min_pixels: PositiveInt | None = None
    """Smaller images are enlarged. By default the checkpoint's limit."""
    max_pixels: PositiveInt | None = None
    """Larger images are shrunk. By default the checkpoint's limit."""
    max_tokens: PositiveInt = 4096
    """Longest prompt (for SFT, conversation), image tokens included. Longer rows are set aside by name."""
    shuffle: bool = True
    """Draw rows in a new order each epoch."""

    @check_key("prompt_template")
    @classmethod
    def _has_one_slot(cls, template: str | None) -> str | None:
        if template is not None and len(QUESTION_SLOT.findall(template)) != 1:
            raise ValueError("must hold {question} exactly once")
        return template

    @check_section(mode="after")
    def _pixel_limits_are_ordered(self) -> Self:
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class Reward(Section):
    function: str
    """A built-in reward, or your own as `package.module:name` or `file.py:name`."""
    weight: float = 1.0
    """Its share of the total reward."""
    options: dict[str, Any] = {}
    """Keyword arguments for the function."""

    @check_section(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value


class Rollout(Section):
    engine: Literal["vllm", "transformers"] | None = None
    """What generates. By default `vllm` on GPUs and `transformers` on a CPU."""
    max_new_tokens: PositiveInt = 1024
    """Longest answer. With tools, all that follows the prompt: turns, observations and their images."""
    temperature: PositiveFloat = 1.0
    """Applied by the sampler and the trainer alike."""
    top_p: float = 1.0
    """Must be 1: the trainer cannot reproduce a truncated distribution."""
    top_k: int = 0
    """Must be 0, for the same reason."""
    replicas: PositiveInt | None = None
    """Copies of the engine. By default one on a CPU, and as many as fit on GPUs."""
    max_sequences: PositiveInt = 256
    """Answers that one replica decodes at a time."""
    max_images: PositiveInt = 8
    """Most images in one sequence, those from tools included. Rows with more are set aside by name."""
    tensor: PositiveInt | None = None
    """GPUs that one vLLM replica is split over, across nodes too. By default the fewest that leave room for a cache."""
    expert_parallel: bool = False
    """Give each of a replica's GPUs whole experts, not a slice of every expert."""
    placement: Literal["colocated", "separate"] = "colocated"
    """Take turns with the trainer on its GPUs, or generate on others."""
    gpus: NonNegativeInt = 0
    """With `separate`, how many of the cluster's GPUs generate. The rest train."""
    overlap: bool = False
    """With `separate`, generate the next batch while training on this one. It is then one step stale."""
    gpu_memory: Annotated[float, Field(gt=0, le=1)] = 0.7
    """The share of each GPU that vLLM takes."""
    replay_routes: bool = False
    """Make the trainer use the experts that the sampler chose."""
    max_logprob_gap: PositiveFloat | None = None
    """Stop if sampler and trainer differ by more on the first step, on average. By default 0.2, or 0.02 in fp32."""
    vllm_options: dict[str, Any] = {}
    """More arguments for `vllm.LLM`."""
    reward_workers: PositiveInt = 2
    """Processes that run the rewards."""
    reward_timeout: PositiveFloat = 30
    """Seconds that one reward may take over one answer."""
    save: bool = False
    """Write each step's groups to `rollouts/`, to replay through `data.trajectories`."""

    @check_section(mode="after")
    def _samples_the_whole_distribution(self) -> Self:
        if self.top_p != 1 or self.top_k > 0:
            raise ValueError(
                "top_p and top_k would bias the gradient, since the trainer normalises over the whole vocabulary; "
                "lower rollout.temperature instead (validation.top_p and validation.top_k are free)"
            )
        return self


class Validation(Section):
    every: PositiveInt = 10
    """Steps between validations. Step 0 and the last step are always validated."""
    max_rows: PositiveInt | None = None
    """Use only the first rows of the file."""
    samples: PositiveInt = 1
    """Answers for each row."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Nucleus sampling; 1 turns it off."""
    top_k: NonNegativeInt = 0
    """Sample among this many likeliest tokens; 0 turns it off."""
    max_new_tokens: PositiveInt | None = None
    """By default `rollout.max_new_tokens`."""


class Train(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear warm-up."""
    decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    final_lr_fraction: Fraction = 0.1
    """The share of `lr` that the decay reaches on the last step."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's moment decays."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """Not applied to norms and biases."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradient clipping; 0 turns it off."""
    share_prefix: bool = True
    """Compute shared prompts and images once. `false` packs every sequence whole."""
    micro_batch_tokens: PositiveInt = 8192
    """Computed tokens in a micro-batch. A longer sequence gets one to itself."""
    recompute: bool = False
    """Recompute each layer's activations in the backward pass."""
    kernels: Literal["triton", "torch"] | None = None
    """What computes log-probs and the loss. By default `triton` on GPUs; a CPU can only interpret it, slowly."""
    bucket_mb: PositiveFloat = 512
    """MiB of weights in transit at a time, for refit and export."""
    optimizer_offload: Fraction = 0.0
    """The share of AdamW's state and work that stays on the host. Needs GPUs."""
    overlap_grad_reduce: bool = False
    """Reduce gradients during the backward pass."""
    overlap_param_gather: bool = False
    """Gather updated weights during the next forward pass. Needs `overlap_grad_reduce`."""
    profile_step: PositiveInt | None = None
    """Record this step's updates with PyTorch's profiler, into `profiles/`."""

    @check_section(mode="after")
    def _overlaps_go_together(self) -> Self:
        if self.overlap_param_gather and not self.overlap_grad_reduce:
            raise ValueError("overlap_param_gather needs overlap_grad_reduce")
        return self

    @property
    def bucket_bytes(self) -> int:
        return int(self.bucket_mb * 2**20)


class Parallel(Section):
    tensor: PositiveInt = 1
    """Tensor parallelism, always with sequence parallelism."""
    pipeline: PositiveInt = 1
    """Pipeline stages."""
    expert: PositiveInt = 1
    """Ranks that the experts are spread over."""
    context: PositiveInt = 1
    """Ranks that each micro-batch's tokens are split over, for long sequences."""
    stage_layers: list[PositiveInt] | None = None
    """Layers on each pipeline stage. By default as even as possible."""


class Cluster(Section):
    nodes: PositiveInt = 1
    """Machines in the run."""
    gpus_per_node: NonNegativeInt = 0
    """0 runs on the CPU."""
    cpu_ranks: PositiveInt | None = None
    """Trainer processes when there is no GPU. By default the fewest that the layout needs."""
    address: str | None = None
    """A running Ray cluster to join. By default `$RAY_ADDRESS`; without that, a private Ray starts on this machine."""
    gpu_memory_gb: PositiveFloat = 80
    """Memory of each GPU, for the plan."""
    gpu_tflops: PositiveFloat = 989
    """Each GPU's dense bf16 peak, for `performance/mfu`. The default is an H100 SXM's."""
    host_memory_gb: PositiveFloat = 1000
    """Memory of each node, for the plan."""
    storage_gb_per_second: PositiveFloat = 1
    """What the file system gives the whole job. It sets the time allowed for saving and loading."""

    @property
    def has_gpus(self) -> bool:
        return self.gpus_per_node > 0


class Checkpoint(Section):
    every: NonNegativeInt = 20
    """Steps between checkpoints. The last step is saved too. 0 saves only when the run is told to stop."""
    keep_last: PositiveInt = 2
    """How many of the newest to keep."""
    keep_best: bool = True
    """Also keep the checkpoint that validated best."""


class Faults(Section):
    timeout_minutes: PositiveFloat = 30
    """A worker that takes longer over one call counts as stuck. Saves and loads get the plan's time on top."""
    restarts: NonNegativeInt = 2
    """How often the run restarts from its checkpoint after a worker fails."""
    engine_restarts: NonNegativeInt = 3
    """How often failed generation replicas are replaced before the whole run restarts."""


class Monitoring(Section):
    tensorboard: bool = True
    """Write the metrics to `tensorboard/`."""
    wandb_project: str | None = None
    """Also send them to this Weights & Biases project."""
    snapshot_every: NonNegativeInt = 10
    """Steps between snapshots of sample groups and expert load, for the report. 0 takes none."""
    snapshot_groups: NonNegativeInt = 2
    """Groups in each snapshot."""


class Recipe(Section):
    description: str = ""
    """One line for `nemo-ext recipes`."""
    run: Run
    model: Model
    data: Data = Data()
    rewards: list[Reward] = Field(default=[Reward(function="exact_match")], min_length=1)
    """Summed by weight. The first is reported as accuracy."""
    algorithm: Algorithm = Algorithm()
    rollout: Rollout = Rollout()
    tools: Tools = Tools()
    validation: Validation = Validation()
    train: Train = Train()
    parallel: Parallel = Parallel()
    cluster: Cluster = Cluster()
    checkpoint: Checkpoint = Checkpoint()
    faults: Faults = Faults()
    monitor: Monitoring = Monitoring()

    @property
    def engine(self) -> str | None:
        """None when nothing is sampled."""
        default = "vllm" if self.cluster.has_gpus else "transformers"
        return (self.rollout.engine or default) if self.algorithm.is_rl and not self.data.trajectories else None

    @property
    def kernels(self) -> str:
        return self.train.kernels or ("triton" if self.cluster.has_gpus else "torch")

    @property
    def remembers_images(self) -> bool:
        """Whether a frozen tower would see the same images again, so that its output is worth keeping."""
        has_old_pass = self.algorithm.is_rl and self.algorithm.mini_batches > 1
        is_needed_again = has_old_pass or self.algorithm.kl_coef > 0 or self.model.keep_tower_output
        return "vision" in self.model.frozen and is_needed_again

    @property
    def longest_sequence(self) -> int:
        answer = max(self.rollout.max_new_tokens, self.validation.max_new_tokens or 0)
        return self.data.max_tokens + answer * self.algorithm.is_rl

    @property
    def takes_turns(self) -> bool:
        """Whether engine and trainer must each give up their memory while the other works."""
        return self.engine == "vllm" and self.rollout.placement == "colocated"

    @check_section(mode="before")
    @classmethod
    def _an_environment_rewards_by_default(cls, given: Any) -> Any:
        tools = given.get("tools") if isinstance(given, dict) else None
        return {"rewards": ["environment"]} | given if isinstance(tools, dict) and tools.get("environment") else given

    @check_section(mode="after")
    def _recorded_groups_have_a_loss(self) -> Self:
        if self.data.trajectories and (self.algorithm.name in ("sft", "spo") or self.algorithm.dynamic_sampling):
            raise ValueError(
                f"data.trajectories cannot be trained with {self.algorithm.name}, or with dynamic sampling"
            )
        return self

    @check_section(mode="after")
    def _overlap_can_work(self) -> Self:
        problems = {
            "needs rollout.placement=separate": self.rollout.placement != "separate",
            "needs algorithm.importance_sampling=token or sequence, to correct for the stale weights": (
                self.algorithm.importance_sampling == "none"
            ),
            "cannot be used with SPO, whose next batch depends on this step's": self.algorithm.name == "spo",
        }
        if self.rollout.overlap and self.engine and any(problems.values()):
            raise ValueError(f"rollout.overlap {', and '.join(text for text, holds in problems.items() if holds)}")
        return self

    @check_section(mode="after")
    def _gpu_features_have_gpus(self) -> Self:
        wanted = {
            "train.optimizer_offload": self.train.optimizer_offload,
            "model.layers=transformer_engine": self.model.layers == "transformer_engine",
        }
        for key, is_on in wanted.items():
            if is_on and not self.cluster.has_gpus:
                raise ValueError(f"{key} needs GPUs, and cluster.gpus_per_node is 0")
        return self

    def changed(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
