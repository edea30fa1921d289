"""The recipe and its smaller sections. docs/recipe-keys.md is generated from the classes of this package."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import model_validator as check_section

from nemo_ext.config.algorithm import PRESETS, AlgorithmSettings
from nemo_ext.config.data import Data
from nemo_ext.config.endpoint import EndpointSettings
from nemo_ext.config.model import Model
from nemo_ext.config.rewards import Reward
from nemo_ext.config.rollout import Rollout, Validation
from nemo_ext.config.section import Fraction, Section
from nemo_ext.config.teacher import Teacher
from nemo_ext.config.tools import Tools

Recomputed = Literal["attention", "mlp", "activation", "vision"]


class RunSettings(Section):
    """Where a run writes, how long it lasts, and its seed."""

    dir: str = Field(min_length=1)
    """The run folder. Recipes that leave it out use `runs/<recipe name>`."""
    steps: NonNegativeInt = 100
    """Batches to train on."""
    epochs: PositiveFloat | None = None
    """End sooner, once this many times the data's rows have been drawn."""
    seed: NonNegativeInt = 0
    """Decides the data order and every sampled token."""
    start_from: str | None = None
    """A checkpoint of another run, or that run for its newest. This run begins at step 0 with those weights."""


class Train(Section):
    """The optimizer, its schedule, and how a batch goes through the model."""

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
    recompute: bool | list[Recomputed] = False
    """`true` recomputes each layer in the backward pass, and a list only [some parts](speed.md#recompute)."""
    fuse_gradient_accumulation: bool = False
    """Add weights' gradients to their fp32 sums within the matrix product. Needs Transformer Engine."""
    fuse_router: bool = False
    """Choose the experts with one kernel of Transformer Engine's. It cannot replay routes."""
    fp8: bool = False
    """Compute the decoder's matrix products in FP8, scaled by blocks. Needs Transformer Engine."""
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
    def recomputes_layers(self) -> bool:
        """Whether a layer keeps only its input."""
        return self.recompute is True

    def recomputes(self, part: Recomputed) -> bool:
        """Whether this part is recomputed, alone or with its whole layer."""
        return self.recompute if isinstance(self.recompute, bool) else part in self.recompute

    @property
    def bucket_bytes(self) -> int:
        """`bucket_mb`, taken as MiB."""
        return int(self.bucket_mb * 2**20)


class Parallel(Section):
    """How the trainer splits the model. The ranks that remain are data parallel."""

    tensor: PositiveInt = 1
    """Tensor parallelism, always with sequence parallelism."""
    pipeline: PositiveInt = 1
    """Pipeline stages."""
    expert: PositiveInt = 1
    """Ranks that the experts are spread over."""
    context: PositiveInt = 1
    """Ranks that each micro-batch's tokens are split over, for long sequences."""
    virtual_stages: PositiveInt | Literal["auto"] = 1
    """A number of runs of layers on each pipeline stage, which leave it [less idle](speed.md#the-pipeline)."""
    stage_layers: list[PositiveInt] | Literal["balanced"] | None = None
    """A list of the layers in each of those runs. By default even; `balanced` also counts the head's work."""
    dispatcher: Literal["alltoall", "deepep"] = "alltoall"
    """What carries tokens to their experts: NCCL's all-to-all, or DeepEP, which must be installed."""

    @check_section(mode="after")
    def _has_what_it_divides(self) -> Self:
        if self.virtual_stages not in (1, "auto") and self.pipeline == 1:
            raise ValueError("virtual_stages needs parallel.pipeline above 1")
        if self.dispatcher == "deepep" and self.expert == 1:
            raise ValueError("dispatcher=deepep needs parallel.expert above 1")
        return self


class Cluster(Section):
    """The machines that a run uses, and what the plan may assume of them."""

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
        """Whether the recipe asks for any, whatever this machine has."""
        return self.gpus_per_node > 0


class Checkpoint(Section):
    """When a run saves, and which saves it keeps."""

    every: NonNegativeInt = 20
    """Steps between checkpoints. The last step is saved too. 0 saves only when the run is told to stop."""
    keep_last: PositiveInt = 2
    """How many of the newest to keep."""
    keep_best: bool = True
    """Also keep the checkpoint that validated best."""
    background: bool = True
    """Write while the run goes on, from a copy on the host of what the GPUs hold. `false` saves that memory."""


class Faults(Section):
    """How much may go wrong before a run restarts or stops."""

    timeout_minutes: PositiveFloat = 30
    """A worker that takes longer over one call counts as stuck. Saves and loads get the plan's time on top."""
    restarts: NonNegativeInt = 2
    """How often the run restarts from its checkpoint after a worker fails."""
    engine_restarts: NonNegativeInt = 3
    """How often failed generation replicas are replaced before the whole run restarts."""
    nonfinite_updates: PositiveInt = 5
    """The run has diverged, and stops, after this many updates in a row whose gradient is not finite."""
    reward_failures: Fraction = 0.5
    """The share of a batch's answers whose reward may fail. Above it, the run stops."""
    reward_failures_by_source: dict[str, Fraction] = {}
    """That share for single sources, whose failures then do not count towards the batch's."""
    reward_failure_steps: PositiveInt = 3
    """One source stops the run when it is above its share in this many batches in a row."""


class Monitoring(Section):
    """What a run records beside metrics.jsonl."""

    tensorboard: bool = True
    """Write the metrics to `tensorboard/`."""
    wandb_project: str | None = None
    """Also send them to this Weights & Biases project."""
    wandb_entity: str | None = None
    """The team that has that project. By default your own."""
    wandb_name: str | None = None
    """The run's name there. By default that of its folder."""
    snapshot_every: NonNegativeInt = 10
    """Steps between snapshots of sample groups and expert load, for the report. 0 takes none."""
    snapshot_groups: NonNegativeInt = 2
    """Groups in each snapshot."""
    snapshot_validation_rows: NonNegativeInt = 8
    """The first held-out rows whose answers are kept at each validation, for a report of several runs."""


class Assumptions(Section):
    """What the estimate of a step's time takes the data to be like. None of it changes the run."""

    prompt_tokens: PositiveInt | None = None
    """With its picture. By default 80% of `data.max_tokens`, or for SFT 25%."""
    image_tokens: NonNegativeInt | None = None
    """By default what `data.max_pixels` allows, up to 90% of the prompt."""
    answer_tokens: PositiveInt | None = None
    """On average. By default 40% of the longest that is allowed."""
    answer_spread: Annotated[float, Field(ge=0, le=3)] = 0.6
    """The standard deviation of the logarithm of an answer's length."""


class Recipe(Section):
    """Every setting of a run. It cannot be altered; `changed` makes a copy."""

    description: str = ""
    """One line for `nemo-ext recipes`."""
    run: RunSettings
    model: Model
    data: Data = Data()
    rewards: list[Reward] = Field(default=[Reward(function="exact_match")], min_length=1)
    """Summed by weight. The first that applies to a row gives its accuracy."""
    algorithm: AlgorithmSettings = AlgorithmSettings()
    teacher: Teacher = Teacher()
    rollout: Rollout = Rollout()
    tools: Tools = Tools()
    endpoint: EndpointSettings = EndpointSettings()
    validation: Validation = Validation()
    train: Train = Train()
    parallel: Parallel = Parallel()
    cluster: Cluster = Cluster()
    checkpoint: Checkpoint = Checkpoint()
    faults: Faults = Faults()
    monitor: Monitoring = Monitoring()
    plan: Assumptions = Assumptions()

    @property
    def engine(self) -> str | None:
        """None when nothing is sampled."""
        default = "vllm" if self.cluster.has_gpus else "transformers"
        return (self.rollout.engine or default) if self.algorithm.is_rl and not self.data.trajectories else None

    @property
    def kernels(self) -> str:
        """`train.kernels`, or else Triton on GPUs and torch on a CPU."""
        return self.train.kernels or ("triton" if self.cluster.has_gpus else "torch")

    @property
    def remembers_images(self) -> bool:
        """Whether a frozen tower would see the same images again, so that its output is worth keeping."""
        algorithm = self.algorithm
        is_needed_again = algorithm.old_passes > 0 or algorithm.needs_reference or self.model.keep_tower_output
        return "vision" in self.model.frozen and is_needed_again

    @property
    def longest_sequence(self) -> int:
        """In tokens: `data.max_tokens` and, for RL, the longest answer in training or validation."""
        answer = max(self.rollout.max_new_tokens, self.validation.max_new_tokens or 0)
        return self.data.max_tokens + answer * self.algorithm.is_rl

    @property
    def longest_pack(self) -> int:
        """In tokens. A sequence is never cut, and nor is a pair."""
        return max(self.train.micro_batch_tokens, self.longest_sequence * (2 if self.algorithm.takes_pairs else 1))

    @property
    def has_several_turns(self) -> bool:
        """Whether an episode may hold more than one answer: through tools, an environment or an agent."""
        return self.tools.is_on or bool(self.rollout.agent)

    @property
    def takes_turns(self) -> bool:
        """Whether engine and trainer must each give up their memory while the other works."""
        return self.engine == "vllm" and self.rollout.placement == "colocated"

    @property
    def transformer_engine_keys(self) -> list[str]:
        """The settings in use that only Transformer Engine's layers have."""
        train = self.train
        is_on = {
            "train.fp8": train.fp8,
            "train.fuse_gradient_accumulation": train.fuse_gradient_accumulation,
            "train.fuse_router": train.fuse_router,
            "train.recompute=[activation]": train.recomputes("activation") and not train.recomputes_layers,
        }
        return [key for key, value in is_on.items() if value]

    @property
    def weight_transport(self) -> str:
        """How a refit travels."""
        if self.engine != "vllm" or not self.cluster.has_gpus:
            return "host"
        # NCCL cannot connect two processes on one GPU.
        return "ipc" if self.rollout.placement == "colocated" else "nccl"

    @check_section(mode="before")
    @classmethod
    def _an_environment_rewards_by_default(cls, given: Any) -> Any:
        tools = given.get("tools") if isinstance(given, dict) else None
        return {"rewards": ["environment"]} | given if isinstance(tools, dict) and tools.get("environment") else given

    @check_section(mode="before")
    @classmethod
    def _distillation_needs_no_reward(cls, given: Any) -> Any:
        algorithm = given.get("algorithm") if isinstance(given, dict) else None
        if isinstance(algorithm, dict) and algorithm.get("name") == "distill" and not given.get("rewards"):
            return given | {"rewards": ["none"]}
        return given

    @check_section(mode="before")
    @classmethod
    def _staleness_is_corrected_by_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        rollout, algorithm = given.get("rollout"), given.get("algorithm") or {}
        is_stale = isinstance(rollout, dict) and rollout.get("max_staleness") not in (None, 0, "0")
        if not is_stale or not isinstance(algorithm, dict) or algorithm.get("old_logprobs") == "sampler":
            return given
        if isinstance(loss := algorithm.get("loss"), str) and AlgorithmSettings(loss=loss).loss_reads(
            "sampler_logprobs"
        ):
            return given  # it makes its own correction
        ratio = algorithm.get("ratio") or PRESETS.get(str(algorithm.get("name")), {}).get("ratio", "token")
        # A whole answer's ratio is clipped so narrowly that the sampler's would always be outside.
        # A user's loss may have no ratio at all.
        if (
            ratio == "token"
            and not algorithm.get("loss")
            and not {"importance_sampling", "old_logprobs"} & algorithm.keys()
        ):
            return given | {"algorithm": algorithm | {"old_logprobs": "sampler"}}
        return given | {"algorithm": {"importance_sampling": "token"} | algorithm}

    @check_section(mode="after")
    def _recorded_groups_have_a_loss(self) -> Self:
        if self.data.trajectories and (self.algorithm.name in ("sft", "dpo", "spo") or self.algorithm.dynamic_sampling):
            raise ValueError(
                f"data.trajectories cannot be trained with {self.algorithm.name}, or with dynamic sampling"
            )
        return self

    @check_section(mode="after")
    def _the_agent_plays_alone(self) -> Self:
        if self.rollout.agent and self.tools.is_on:
            raise ValueError("an agent brings its own tools, so rollout.agent cannot be combined with those of tools")
        if self.rollout.agent and self.algorithm.name == "spo":
            raise ValueError("SPO scores each prompt's last answer again, and with rollout.agent the prompt may vary")
        return self

    @check_section(mode="after")
    def _pictures_are_not_numbered_anew(self) -> Self:
        if self.engine and self.has_several_turns and self.data.template_options.get("add_vision_id"):
            raise ValueError("data.template_options.add_vision_id would number the pictures from 1 again in each turn")
        return self

    @check_section(mode="after")
    def _pairs_are_never_stale(self) -> Self:
        if self.algorithm.takes_pairs and self.rollout.max_staleness:
            raise ValueError("dpo samples nothing, so rollout.max_staleness has nothing to run ahead")
        return self

    @check_section(mode="after")
    def _the_teacher_has_a_pupil(self) -> Self:
        teacher, algorithm = self.teacher, self.algorithm
        if not teacher.path and (algorithm.name == "distill" or teacher != Teacher()):
            raise ValueError("algorithm.name=distill, and the other keys of teacher, need teacher.path")
        if teacher.path and not algorithm.is_rl:
            raise ValueError(f"a teacher scores the policy's own answers, and {algorithm.name} samples none")
        if teacher.path and teacher.weight and not teacher.top_k and algorithm.averages_advantages:
            raise ValueError(
                "algorithm.ratio=sequence would average the teacher's term over each answer; "
                "use gspo_token, or teacher.top_k"
            )
        if algorithm.name == "distill" and not (teacher.weight or algorithm.loss):
            raise ValueError("algorithm.name=distill learns nothing with teacher.weight=0")
        return self

    @check_section(mode="after")
    def _overlap_can_work(self) -> Self:
        problems = {
            "needs rollout.placement=separate": self.rollout.placement != "separate",
            "needs algorithm.importance_sampling=token or sequence, to correct for the stale weights": (
                not self.algorithm.corrects_for_the_sampler
            ),
            "cannot be used with SPO, which takes rollout.max_staleness instead": self.algorithm.name == "spo",
        }
        if self.rollout.overlap and not self.rollout.max_staleness and self.engine and any(problems.values()):
            raise ValueError(f"rollout.overlap {', and '.join(text for text, holds in problems.items() if holds)}")
        return self

    @check_section(mode="after")
    def _gpu_features_have_gpus(self) -> Self:
        wanted = {
            "train.optimizer_offload": self.train.optimizer_offload,
            "model.layers=transformer_engine": self.model.layers == "transformer_engine",
            "parallel.dispatcher=deepep": self.parallel.dispatcher == "deepep",
            "rollout.fp8": self.rollout.fp8,
        }
        wanted |= dict.fromkeys(self.transformer_engine_keys, True)
        for key, is_on in wanted.items():
            if is_on and not self.cluster.has_gpus:
                raise ValueError(f"{key} needs GPUs, and cluster.gpus_per_node is 0")
        return self

    @check_section(mode="after")
    def _fast_paths_can_work(self) -> Self:
        train, is_bf16 = self.train, self.model.dtype == "bfloat16"
        if self.transformer_engine_keys and self.model.layers == "local":
            raise ValueError(f"{self.transformer_engine_keys[0]} needs Transformer Engine, and model.layers is local")
        if train.fuse_router and self.rollout.replay_routes:
            raise ValueError("train.fuse_router would ignore the routes of rollout.replay_routes; turn one of them off")
        if self.model.lora.rank and (train.fp8 or train.fuse_gradient_accumulation):
            raise ValueError("train.fp8 and train.fuse_gradient_accumulation do not work with LoRA")
        if not is_bf16 and (train.fp8 or self.rollout.fp8 or self.parallel.dispatcher == "deepep"):
            raise ValueError("train.fp8, rollout.fp8 and parallel.dispatcher=deepep need model.dtype=bfloat16")
        if self.rollout.fp8 and self.engine == "transformers":
            raise ValueError("rollout.fp8 needs rollout.engine=vllm")
        if self.rollout.fp8 and self.engine and not self.algorithm.corrects_for_the_sampler:
            raise ValueError("rollout.fp8 needs algorithm.importance_sampling, to correct for the sampler's rounding")
        return self

    def without_a_teacher(self) -> Self:
        """For a command that trains nothing."""
        return self.model_copy(update={"teacher": Teacher()})

    def for_the_teacher(self) -> Self:
        """The recipe as the teacher's ranks see it: its model and its layout, and nothing that trains."""
        teacher, parallel = self.teacher, Parallel(**self.teacher.parallel.model_dump())
        own = {"path": teacher.path, "expert_layout": teacher.expert_layout}
        model = Model.model_validate(own | self.model.model_dump(include={"dtype", "provider", "layers"}))
        train = Train(micro_batch_tokens=self.train.micro_batch_tokens, share_prefix=self.train.share_prefix)
        train = train.model_copy(update={"kernels": self.train.kernels, "bucket_mb": self.train.bucket_mb})
        sections = {"model": model, "parallel": parallel, "train": train, "algorithm": AlgorithmSettings()}
        return self.model_copy(update=sections).changed("cluster", cpu_ranks=None)

    def changed(self, section: str, **values: Any) -> Self:
        """A copy with these values in one section. They are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
