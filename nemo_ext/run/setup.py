"""The checks that every job makes before it starts a worker."""

import logging
from typing import Any

from nemo_ext.config.data import Sources
from nemo_ext.config.layout import Layout, plan_layout
from nemo_ext.config.schema import Recipe
from nemo_ext.config.tools import Tools
from nemo_ext.data.dataset import Dataset
from nemo_ext.envs.rewards.pool import Rewards
from nemo_ext.envs.tools.environment import Environment
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.errors import UserError
from nemo_ext.models.folders import locate
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.requirements import packages_for, require
from nemo_ext.run.checkpoints.store import LORA_IDENTITY, MODEL_IDENTITY

log = logging.getLogger(__name__)


def open_model(recipe: Recipe, check_packages: bool = True) -> tuple[Recipe, Pretrained, Layout]:
    """The returned recipe names the model by a local path that every worker can open."""
    if check_packages:
        require(packages_for(recipe))
    family = Pretrained(locate(recipe.model.path, weights=False)).family  # checked before any long download
    plan_layout(recipe, family.shape)
    if check_packages and recipe.cluster.has_gpus:
        require(family.gpu_packages)
    model = Pretrained(locate(recipe.model.path))
    for note in WeightFiles(model, recipe.model.expert_layout).notes:
        log.warning("%s", note)
    return recipe.changed("model", path=str(model.folder)), model, plan_layout(recipe, model.shape)


def require_a_gradient(recipe: Recipe) -> None:
    """Raises for a recipe that would run to its end and change nothing."""
    algorithm = recipe.algorithm
    is_its_own_baseline = recipe.engine and algorithm.name != "spo" and algorithm.group_size == 1
    if not is_its_own_baseline:
        return
    cause = "with algorithm.group_size=1 an answer is its own baseline"
    advice = "sample more answers, or use algorithm.name=spo"
    if not (algorithm.kl_coef or algorithm.entropy_coef):
        raise UserError(f"{cause}, so {algorithm.name} has no gradient; {advice}")
    log.warning("%s, so the rewards teach nothing and only the KL and entropy terms are trained; %s", cause, advice)


def warn_of_uncorrected_staleness(recipe: Recipe) -> None:
    """A recipe may choose that, but one written out in full says `none` without having chosen."""
    if recipe.engine and recipe.rollout.max_staleness and not recipe.algorithm.corrects_for_the_sampler:
        log.warning(
            "With algorithm.importance_sampling=none, nothing corrects for rollout.max_staleness; "
            "set it to token, or set algorithm.old_logprobs=sampler"
        )


def checked_tools(settings: Tools) -> Toolbox:
    """Raises for a tool or an environment that cannot be called."""
    if settings.environment:
        Environment(settings)
    return Toolbox(settings)


def open_rewards(recipe: Recipe) -> Rewards:
    """Raises for a reward that cannot be called."""
    rewards = Rewards(recipe.rewards, recipe.rollout)
    if recipe.tools.environment and not rewards.reads_environment:
        log.warning("No reward reads what %s gives; add `environment` to rewards", recipe.tools.environment)
    return rewards


def open_data(sources: Sources, recipe: Recipe, model: Pretrained, rewards: Rewards | None = None) -> Dataset:
    """Rows as this recipe sees them: prompts for RL, whole conversations for SFT."""
    is_rl = recipe.algorithm.is_rl
    return Dataset(
        sources,
        recipe.data,
        model.chat_for(recipe.data),
        as_prompts=is_rl,
        max_images=recipe.rollout.max_images if is_rl else None,
        max_videos=recipe.rollout.max_videos if is_rl else None,
        require=rewards.require_arguments if rewards else lambda sample: None,
        introduce_tools=Toolbox(recipe.tools).introduce,
    )


def run_identity(recipe: Recipe, model: Pretrained) -> dict[str, Any]:
    """What must stay the same for a run to resume, under the name that an error would give it."""
    return {
        MODEL_IDENTITY: WeightFiles(model, recipe.model.expert_layout).fingerprint(),
        "model.dtype": recipe.model.dtype,
        "model.freeze": sorted(recipe.model.freeze),
        LORA_IDENTITY: recipe.model.lora.model_dump() if recipe.model.lora.rank else None,
        "algorithm.name": recipe.algorithm.name,
        "run.seed": recipe.run.seed,
        "data.shuffle": recipe.data.shuffle,
    }
