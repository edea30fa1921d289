"""Converts a NeMo-RL recipe into a nemo-ext recipe, and reports the settings that were not carried over.

Each helper consumes the NeMo-RL settings that it translates. Any setting that is left at the end and is switched on
goes in the report.
"""

import math
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nemo_ext.config.data import QUESTION_SLOT
from nemo_ext.config.keys import format_validation_error
from nemo_ext.config.schema import Recipe
from nemo_ext.core.errors import UserError
from nemo_ext.importers.imported import ImportedRecipe
from nemo_ext.importers.nemo_rl.settings import Settings
from nemo_ext.nemo_rl import rewards

_MEGATRON, _GENERATION = "policy.megatron_cfg", "policy.generation"
# The Hugging Face dataset and split for each of NeMo-RL's built-in datasets and splits.
_DATASETS = {
    ("clevr-cogent", "train"): "MMInstruction/Clevr_CoGenT_TrainA_70K_Complex@train",
    ("clevr-cogent", "valA"): "MMInstruction/Clevr_CoGenT_ValA@train",
    ("clevr-cogent", "valB"): "MMInstruction/Clevr_CoGenT_ValB@train",
    **{("geometry3k", split): f"hiyouga/geometry3k@{split}" for split in ("train", "validation", "test")},
}
# NeMo-RL's datasets whose prompts have the image before the text.
_WITH_THE_IMAGE_FIRST = ("clevr-cogent", "geometry3k", "refcoco")
# NeMo-RL's data processors that ignore the system prompt file.
_WITHOUT_A_SYSTEM_PROMPT = ("vlm_hf_data_processor", "sft_processor")
# Glob patterns for settings that affect how the work is done, but not what is computed. Any other setting that is
# switched on and was not translated is reported as changing the mathematics.
_MECHANICS = (
    *("logger.*", "cluster.*", "checkpointing.*", "data_plane.*", "*num_workers", "*.debug_*", "*val_*", "*stop_at_*"),
    *("*batch_size", "*_batching.*", "*_packing.*", "*divisible_by", "*chunk_size", "*offload*", "*deduplicate*"),
    *(
        "*_fusion",
        "*fused*",
        "*foreach",
        "*cuda_graph*",
        "*env_vars*",
        "*.checkpoint.*",
        "*recompute_*",
        "*memory_level",
    ),
    *(
        "*parallel_size",
        "*sequence_parallel",
        "*parallel_config.*",
        "*dispatcher_type",
        "*pipeline_dtype",
        "*defer_fp32*",
    ),
    *(
        "*dtensor_cfg._v2",
        "*replicate_size",
        "*distributed_optimizer",
        "*precision_aware*",
        "*sgd_momentum",
        "*params_dtype",
    ),
    *("*optimizer.bf16", "*.seed", "*.processor", "data.add_[be]os", "*bias_update_rate"),
    *(
        f"{_GENERATION}.{part}*"
        for part in ("vllm_cfg", "vllm_kwargs", "mcore", "refit", "port", "backend", "real_quant")
    ),
)


def import_recipe(path: Path) -> ImportedRecipe:
    """Converts the NeMo-RL GRPO or SFT recipe at `path` into a nemo-ext recipe, with a report of the differences.

    Raises UserError if the file is not such a recipe, or if the converted recipe is not valid.
    """
    theirs, ours = Settings(path), ImportedRecipe(path)
    kind = next((name for name in ("grpo", "sft") if theirs.peek(name)), None)
    if kind is None or not theirs.peek("policy.model_name"):
        raise UserError(f"{path} is not a NeMo-RL GRPO or SFT recipe: it needs policy.model_name, and grpo or sft")
    try:
        _run_and_model(theirs, ours, kind)
        _optimizer(theirs, ours)
        _logging(theirs, ours)
        _data(theirs, ours)
        (_grpo if kind == "grpo" else _sft)(theirs, ours)
        theirs.drop_disabled_sections()
        ours.mechanics += [f"{key}: {value!r}" for key, value in theirs.drop(*_MECHANICS).items() if _is_on(value)]
        ours.mathematics += [
            f"{key}: {value!r:.80} is not carried over" for key, value in theirs.drop("*").items() if _is_on(value)
        ]
        Recipe.model_validate(ours.recipe)
    except ValidationError as error:
        raise UserError(f"{path} cannot be imported: {format_validation_error(error)}") from None
    except (TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{path} has a missing or ill-typed setting: {error!r}") from None
    return ours


def _is_on(value: Any) -> bool:
    """Whether a setting's value switches something on: it is truthy, and is not the string "none" or "None"."""
    return bool(value) and value not in ("none", "None")


def _run_and_model(theirs: Settings, ours: ImportedRecipe, kind: str) -> None:
    """Translates NeMo-RL's run length, model, cluster, parallel sizes and LoRA settings into the nemo-ext recipe.

    `kind` is the name of the NeMo-RL recipe's main section: "grpo" or "sft".
    """
    name, saves = theirs.take("policy.model_name"), theirs.take("checkpointing.enabled")
    ours.set(
        run={
            "dir": theirs.take("checkpointing.checkpoint_dir", f"runs/{theirs.path.stem}"),
            "steps": theirs.take(f"{kind}.max_num_steps"),
            "epochs": theirs.take(f"{kind}.max_num_epochs"),
            "seed": theirs.take(f"{kind}.seed"),
        },
        model={"path": name, "dtype": theirs.take("policy.precision")},
        cluster={"nodes": theirs.take("cluster.num_nodes"), "gpus_per_node": theirs.take("cluster.gpus_per_node")},
        checkpoint={"every": theirs.take("checkpointing.save_period") if saves else 0},
        validation={"every": theirs.take(f"{kind}.val_period") or None},
    )
    if not any(
        family in name.lower() for family in ("qwen3-", "qwen3.5-", "qwen3.6-", "qwen2.5-vl", "qwen2-vl", "smolvlm")
    ):
        ours.needs_attention.append(f"model.path: {name} does not look like one of the families in docs/models.md")
        ours.has_unknown_model = True
    precision = ours.recipe["model"].get("dtype")
    expected = {"policy.tokenizer.name": name, f"{_GENERATION}.vllm_cfg.precision": precision}
    for key, usual in (expected | {f"{_GENERATION}.vllm_cfg.kv_cache_dtype": "auto"}).items():
        if (value := theirs.take(key, usual)) != usual:
            ours.mathematics.append(f"{key}: {value} becomes {usual}")
    uses_megatron = theirs.peek(f"{_MEGATRON}.enabled")
    backend = _MEGATRON if uses_megatron else "policy.dtensor_cfg"
    theirs.take(f"{backend}.enabled")
    ours.set(train={"recompute": theirs.take(f"{backend}.activation_checkpointing")})
    if uses_megatron:
        ours.set(
            parallel={
                key: theirs.take(f"{backend}.{key}_model_parallel_size") for key in ("tensor", "pipeline", "expert")
            }
            | {"context": theirs.take(f"{backend}.context_parallel_size")}
        )
        frozen = []
        if theirs.take(f"{backend}.freeze_moe_router"):
            frozen.append("router")
        ours.set(model={"freeze": frozen})
        if (dtype := theirs.take(f"{backend}.moe_router_dtype")) != "fp32":
            ours.mathematics.append(f"{backend}.moe_router_dtype: {dtype} becomes fp32")
    else:
        ours.set(parallel={"tensor": theirs.take(f"{backend}.tensor_parallel_size")})
    lora = f"{backend}.{'peft' if uses_megatron else 'lora_cfg'}"
    if theirs.peek(f"{lora}.enabled"):
        theirs.take(f"{lora}.enabled")
        ours.set(model={"lora": {"rank": theirs.take(f"{lora}.dim"), "alpha": theirs.take(f"{lora}.alpha")}})
        ours.mathematics.append("LoRA adapts each of the decoder's matrices here, with PEFT's initialisation")
    else:
        ours.mathematics.append("the vision tower trains here, whatever NeMo-RL's back end did; see model.freeze")


def _optimizer(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates NeMo-RL's optimizer and learning-rate schedule into the nemo-ext recipe.

    A NeMo-RL recipe has optimizer settings for both its Megatron and its DTensor back end. Only those of the enabled
    back end are translated.
    """
    ours.set(train={"max_grad_norm": theirs.take("policy.max_grad_norm", 0)})
    if theirs.peek(f"{_MEGATRON}.enabled"):
        theirs.drop("policy.optimizer*", "policy.scheduler*")
        adam, schedule = (
            lambda key, part=part: theirs.take(f"{_MEGATRON}.{part}.{key}") for part in ("optimizer", "scheduler")
        )
        lr, style, kind = float(adam("lr")), schedule("lr_decay_style"), adam("optimizer")
        floor, decay_steps = float(adam("min_lr") or 0) / lr, schedule("lr_decay_iters")
        warmup, first_lr = schedule("lr_warmup_iters"), schedule("lr_warmup_init")
        values = {"lr": lr, "betas": [adam("adam_beta1"), adam("adam_beta2")], "eps": adam("adam_eps")}
        values |= {"weight_decay": adam("weight_decay"), "max_grad_norm": adam("clip_grad")}
        if adam("optimizer_cpu_offload"):
            values["optimizer_offload"] = adam("optimizer_offload_fraction")
        if theirs.peek(f"{_MEGATRON}.scheduler.weight_decay_incr_style") == "constant":
            values["weight_decay"] = theirs.peek(f"{_MEGATRON}.scheduler.end_weight_decay", values["weight_decay"])
            theirs.drop(f"{_MEGATRON}.scheduler.*weight_decay*")
        if style in ("linear", "cosine"):
            values |= {"decay": style, "final_lr_fraction": floor}
            ours.mathematics.append(f"the {style} decay ends on the last step, not after lr_decay_iters: {decay_steps}")
        elif style != "constant":
            ours.mathematics.append(f"lr_decay_style: {style} becomes constant")
    else:
        values = {key: theirs.take(f"policy.optimizer.kwargs.{key}") for key in ("lr", "betas", "eps", "weight_decay")}
        kind, warmup, first_lr = theirs.take("policy.optimizer.name"), None, None
        stages = theirs.take("policy.scheduler", [])
        for stage in stages if isinstance(stages, list) else [stages]:
            name, options = stage.get("name", "").rpartition(".")[2], stage.get("kwargs", {})
            if name == "LinearLR" and options.get("end_factor", 1) == 1 and warmup is None:
                warmup, first_lr = options.get("total_iters", 5), options.get("start_factor", 1 / 3) * values["lr"]
            elif name and not (name == "ConstantLR" and options.get("factor") == 1):
                ours.mathematics.append(f"policy.scheduler: {name} {options} is not carried over; see train.decay")
        if values["weight_decay"]:
            ours.mathematics.append("weight decay spares norms and biases here")
    if kind not in ("adam", "torch.optim.AdamW"):
        ours.mathematics.append(f"the optimizer {kind} becomes AdamW")
    if warmup:
        ours.mathematics.append(f"the warm-up starts from lr/{warmup}, not from {float(first_lr or 0):g}")
    ours.set(train=values | {"warmup_steps": warmup})


def _logging(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates NeMo-RL's settings for TensorBoard and Weights & Biases into the nemo-ext recipe."""
    ours.set(monitor={"tensorboard": theirs.take("logger.tensorboard_enabled")})
    if theirs.take("logger.wandb_enabled"):
        ours.set(monitor={f"wandb_{key}": theirs.take(f"logger.wandb.{key}") for key in ("project", "name", "entity")})


def _data(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates NeMo-RL's datasets into the nemo-ext recipe, and copies in the text of its prompt files.

    Those files hold the prompt template and the system prompt.
    """
    ours.set(data={"shuffle": theirs.take("data.shuffle"), "max_tokens": theirs.take("data.max_input_seq_length")})
    for key in ("train", "validation"):
        if isinstance(theirs.peek(f"data.{key}"), list):
            ours.needs_attention.append(f"data.{key}: list these as sources: {theirs.take(f'data.{key}')}")
        elif name := theirs.take(f"data.{key}.dataset_name"):
            split = theirs.take(f"data.{key}.split", "train")
            path = theirs.take(f"data.{key}.data_path") or _DATASETS.get((name, split))
            ours.set(data={key: path})
            if name in _WITH_THE_IMAGE_FIRST:
                ours.set(data={"images_first": True})
            if name == "clevr-cogent" and key == "train" and theirs.peek("sft"):
                ours.mathematics.append("the answers keep their <answer> tags, which NeMo-RL's loader takes off")
            if path is None:
                ours.needs_attention.append(f"data.{key}: give a file or hub name for NeMo-RL's {name} ({split})")
    processor = theirs.peek("data.train.processor") or theirs.peek("data.default.processor")
    for ours_key, key in (("prompt_template", "prompt_file"), ("system_prompt", "system_prompt_file")):
        if name := theirs.take(f"data.train.{key}") or theirs.take(f"data.default.{key}"):
            if key == "system_prompt_file" and processor in _WITHOUT_A_SYSTEM_PROMPT:
                ours.mechanics.append(f"{key}: {name}, which NeMo-RL's {processor} does not use either")
                continue
            # NeMo-RL is started from its repository's root, which is somewhere above the recipe.
            found = next(
                (root / name for root in (Path(), *theirs.path.absolute().parents) if (root / name).is_file()), None
            )
            if found is None:
                ours.needs_attention.append(f"data.{ours_key}: {name} was not found, so put its text there")
                continue
            text = found.read_text(encoding="utf-8-sig")
            if key == "prompt_file":  # NeMo-RL's prompt file is a Python format string
                try:
                    text = text.format("{question}")
                except (IndexError, KeyError, ValueError):
                    text = ""
                if len(QUESTION_SLOT.findall(text)) != 1:
                    ours.needs_attention.append(
                        f"data.prompt_template: {name} does not have exactly one place for the question"
                    )
                    continue
            ours.set(data={ours_key: text})


def _sft(theirs: Settings, ours: ImportedRecipe) -> None:
    """Selects SFT in the nemo-ext recipe, and translates NeMo-RL's batch size and maximum sequence length into it."""
    ours.set(algorithm={"name": "sft", "prompts_per_step": theirs.take("policy.train_global_batch_size")})
    ours.set(data={"max_tokens": theirs.take("policy.max_total_sequence_length")})


def _grpo(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates NeMo-RL's batch, advantage, loss, generation and reward settings into the nemo-ext recipe."""
    prompts, group = theirs.take("grpo.num_prompts_per_step"), theirs.take("grpo.num_generations_per_prompt")
    batch = theirs.take("policy.train_global_batch_size", prompts * group)
    if prompts * group % batch or batch % group:
        ours.mathematics.append(f"train_global_batch_size: {batch} is rounded, since mini-batches hold whole groups")
    estimator = {
        key: theirs.take(f"grpo.adv_estimator.{key}", theirs.take(f"grpo.{key}"))
        for key in ("normalize_rewards", "use_leave_one_out_baseline")
    }
    normalizes, leaves_one_out = map(bool, estimator.values())
    if theirs.peek("grpo.adv_estimator.name", "grpo") == "grpo":
        theirs.drop("grpo.adv_estimator.name", "grpo.adv_estimator.minus_baseline")
    if normalizes and leaves_one_out:
        ours.mathematics.append(
            "advantages are divided by the whole group's deviation; NeMo-RL leaves the answer out of it"
        )
    by_sequence, kl = (
        theirs.take("loss_fn.sequence_level_importance_ratios"),
        theirs.take("loss_fn.reference_policy_kl_penalty"),
    )
    algorithm = {
        "name": "gspo" if by_sequence else "grpo",
        "prompts_per_step": prompts,
        "group_size": group,
        "mini_batches": min(prompts, math.ceil(prompts * group / batch)),
        "baseline": "leave_one_out" if leaves_one_out else "mean",
        "normalize_advantages": normalizes,
        "clip": "weight" if theirs.take("loss_fn.use_cispo") else None,
        "clip_low": theirs.take("loss_fn.ratio_clip_min"),
        "clip_high": theirs.take("loss_fn.ratio_clip_max"),
        "loss_mean": "token" if theirs.take("loss_fn.token_level_loss", True) else "sequence",
        "kl_coef": kl,
    }
    if not kl:
        theirs.drop("loss_fn.reference_policy_kl_type", "loss_fn.kl_*")
    elif theirs.peek("loss_fn.reference_policy_kl_type") == "k3":
        theirs.drop("loss_fn.reference_policy_kl_type")
    if kl:
        ours.recipe.setdefault("algorithm", {})["kl_cap"] = theirs.take("loss_fn.kl_output_clamp_value")
        ours.mathematics.append(
            "the KL term has the same value, but not the same gradient: NeMo-RL's also has the part that comes from "
            "the tokens being sampled by the policy"
        )
    if theirs.peek("loss_fn.kl_input_clamp_value") == 20:
        theirs.drop("loss_fn.kl_input_clamp_value")
    if theirs.take("loss_fn.use_importance_sampling_correction"):
        algorithm["importance_sampling"] = "sequence" if by_sequence else "token"
        is_truncated = theirs.peek("loss_fn.truncated_importance_sampling_type") in ("tis", None)
        cap = theirs.take("loss_fn.truncated_importance_sampling_ratio") if is_truncated else None
        algorithm["importance_cap"] = cap or 1e9
        if is_truncated:
            theirs.drop("loss_fn.truncated_importance_sampling_type")
    rounds = theirs.take("grpo.dynamic_sampling_max_gen_batches", 10)
    if theirs.peek("grpo.batch_multiplier") == 1:
        theirs.drop("grpo.batch_multiplier")
    if theirs.take("grpo.use_dynamic_sampling"):
        algorithm["dynamic_sampling"] = max(rounds - 1, 1)
        ours.mathematics.append("dynamic sampling keeps groups whose first reward varies, not whose total does")
    if theirs.peek("grpo.max_rollout_turns") == 1:
        theirs.drop("grpo.max_rollout_turns")
    ours.set(algorithm=algorithm)
    # Assigned directly because `set` skips None, and a null must override the default of 3.
    ours.recipe["algorithm"]["dual_clip"] = theirs.take("loss_fn.ratio_clip_c")
    _generation(theirs, ours)
    _rewards(theirs, ours)


def _generation(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates NeMo-RL's sampling settings for training and validation, and vLLM's GPUs, into the nemo-ext recipe."""

    def take(key: str) -> Any:
        return theirs.take(f"{_GENERATION}.{key}")

    total, longest = theirs.take("policy.max_total_sequence_length"), take("max_new_tokens")
    if total and ours.recipe["data"].get("max_tokens", total) + longest > total:
        ours.mathematics.append(f"an answer may always have {longest} tokens; NeMo-RL stops at {total} with its prompt")
    top_p, top_k = take("top_p"), take("top_k")
    if top_p not in (None, 1) or (top_k or 0) > 0:
        ours.mathematics.append(
            f"top_p: {top_p} and top_k: {top_k} are dropped; training samples the whole distribution"
        )
    rollout = {
        "max_new_tokens": longest,
        "temperature": take("temperature"),
        "gpu_memory": take("vllm_cfg.gpu_memory_utilization"),
    }
    rollout["tensor"] = size if (size := take("vllm_cfg.tensor_parallel_size") or 1) > 1 else None
    if take("colocated.enabled") is False:
        gpus = take("colocated.resources.gpus_per_node") or ours.recipe["cluster"]["gpus_per_node"]
        rollout |= {"placement": "separate", "gpus": gpus * (take("colocated.resources.num_nodes") or 1)}
    validation = {"temperature": take("val_temperature"), "top_p": take("val_top_p"), "top_k": take("val_top_k")}
    validation |= {
        "max_rows": theirs.take("grpo.max_val_samples"),
        "samples": theirs.take("grpo.val_num_generations_per_prompt"),
    }
    ours.set(rollout=rollout, validation=validation)


def _rewards(theirs: Settings, ours: ImportedRecipe) -> None:
    """Translates the reward functions of the NeMo-RL environment in use, and the penalty for overlong answers.

    The functions' weights are normalised by their sum. A function that has no equivalent here is reported.
    """
    name = theirs.take("data.train.env_name") or theirs.take("data.default.env_name")
    listed = theirs.peek(f"env.{name}.reward_functions", [])
    theirs.drop("env.*")  # the other environments are not in use
    known = [each for each in listed if each["name"] in ("format", "exact_alnum", "math_expr", "geo3k", "bbox_giou")]
    total = sum(each["weight"] for each in listed)
    # A recipe's first reward is reported as accuracy, so the format reward goes last.
    carried = [
        {
            "function": f"{rewards.__name__}:{each['name']}",
            "weight": each["weight"] / total,
            "options": each.get("kwargs") or {},
        }
        for each in sorted(known, key=lambda each: each["name"] == "format")
    ]
    if not listed or len(known) < len(listed):
        ours.needs_attention.append(
            f"rewards: the environment {name} was not carried over in full; name its class as a reward"
        )
    if carried and theirs.peek("grpo.reward_shaping.enabled"):
        shaping = {
            key: theirs.take(f"grpo.reward_shaping.{key}")
            for key in ("enabled", "overlong_buffer_length", "overlong_buffer_penalty", "max_response_length")
        }
        options = {"buffer": shaping["overlong_buffer_length"], "max_new_tokens": shaping["max_response_length"]}
        carried.append({"function": "overlong", "weight": shaping["overlong_buffer_penalty"], "options": options})
    if carried:
        ours.recipe["rewards"] = carried
