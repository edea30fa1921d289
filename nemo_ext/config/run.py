"""The keys for a run itself: its length, its checkpoints, its faults and its records."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_ext.config.section import Fraction, Section


class RunSettings(Section):
    """Where a run writes, how long it lasts, and its seed."""

    dir: str = Field(min_length=1)
    """The run folder. Recipes that leave it out use `runs/<recipe name>`."""
    steps: NonNegativeInt = 100
    """Batches to train on."""
    epochs: PositiveFloat | None = None
    """End sooner, after this many passes over the data. Rows that are set aside make a pass shorter."""
    seed: NonNegativeInt = 0
    """Decides the data order and every sampled token."""
    start_from: str | None = None
    """A checkpoint of another run, or that run for its newest. This run begins at step 0 with those weights."""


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
