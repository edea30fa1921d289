"""What the trainer and the engines are told of a recipe: a few sections, and single values from the others."""

from dataclasses import dataclass
from typing import Self

from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.cluster import Cluster
from nemo_ext.config.data import Data
from nemo_ext.config.layout import Layout
from nemo_ext.config.model import Model
from nemo_ext.config.rollout import Rollout
from nemo_ext.config.run import Faults, RunSettings
from nemo_ext.config.schema import Recipe
from nemo_ext.config.teacher import Teacher
from nemo_ext.config.train import Train
from nemo_ext.system.user_code import ImportContext


@dataclass(frozen=True)
class TrainerSettings:
    """For the `Trainer` and its ranks. `Recipe`, `Rollout` and `Parallel` document the single values."""

    run: RunSettings
    model: Model
    algorithm: AlgorithmSettings
    train: Train
    data: Data  # an export keeps its limits on pixels
    cluster: Cluster
    faults: Faults
    temperature: float
    max_new_tokens: int
    kernels: str
    dispatcher: str
    remembers_images: bool
    teacher: Teacher
    code: ImportContext  # for the user's loss

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """The recipe's share for the trainer."""
        return cls(
            run=recipe.run,
            model=recipe.model,
            algorithm=recipe.algorithm,
            train=recipe.train,
            data=recipe.data,
            cluster=recipe.cluster,
            faults=recipe.faults,
            temperature=recipe.rollout.temperature,
            max_new_tokens=recipe.rollout.max_new_tokens,
            kernels=recipe.kernels,
            dispatcher=recipe.parallel.dispatcher,
            remembers_images=recipe.remembers_images,
            teacher=recipe.teacher,
            code=ImportContext(),
        )


@dataclass(frozen=True)
class EngineSettings:
    """For one replica. `Recipe` and `Layout` document the single values."""

    model: Model
    rollout: Rollout
    data: Data  # for its limits on pixels
    cluster: Cluster
    engine: str | None
    tensor_ranks: int
    longest_sequence: int
    uses_sleep_mode: bool

    @classmethod
    def of(cls, recipe: Recipe, layout: Layout) -> Self:
        """The recipe's share for each of the layout's replicas."""
        return cls(
            model=recipe.model,
            rollout=recipe.rollout,
            data=recipe.data,
            cluster=recipe.cluster,
            engine=recipe.engine,
            tensor_ranks=layout.replica_ranks // recipe.rollout.data_parallel,
            longest_sequence=recipe.longest_sequence,
            uses_sleep_mode=recipe.uses_sleep_mode,
        )
