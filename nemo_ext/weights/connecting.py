"""Plans the refit from what the trainer's ranks hold and the engines' need, and has the two sides meet."""

from collections.abc import Sequence
from datetime import timedelta

import torch

from nemo_ext.config.layout import Layout
from nemo_ext.config.parts import TrainerSettings
from nemo_ext.inference.engine import Engine
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.runtime.handles import Handle, Team, results
from nemo_ext.trainer.rank import Rank
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.schedule import Schedule, plan_refit


class Connector:
    """The plan is made once, and serves replicas that are started again too."""

    def __init__(
        self, ranks: Team[Rank], settings: TrainerSettings, layout: Layout, model: Pretrained, transport: str, host: str
    ) -> None:
        """`host` is that of rank 0."""
        self._ranks, self._settings, self._layout = ranks, settings, layout
        self._model, self._transport, self._host = model, transport, host
        self._schedule: Schedule | None = None

    def connect(self, engines: Sequence[Handle[Engine]]) -> None:
        """Replaces any earlier connection."""
        self._schedule = self._schedule or self._plan(engines[0])
        connection = Connection(
            transport=self._transport,
            host=self._host,
            port=self._ranks.call(Rank.open_meeting, self._host)[0],
            # Longer than the driver waits, so that it is the driver that reports a hang.
            timeout=timedelta(minutes=self._settings.faults.timeout_minutes + 10),
            schedule=self._schedule,
            trainer_ranks=self._layout.ranks,
            stages=self._layout.pipeline,
            replicas=len(engines),
        )
        shared = self._ranks.share(connection)
        joining = []
        for replica, engine in enumerate(engines):
            joining.append(engine.submit(Engine.connect, shared, replica * connection.shards))
        results(joining + self._ranks.submit(Rank.connect, shared))

    def _plan(self, engine: Handle[Engine]) -> Schedule:
        (needed_blocks,) = results([engine.submit(Engine.needed_weights)])
        held, dtype = self._ranks.call(Rank.held_weights), getattr(torch, self._settings.model.dtype)
        stages, bucket_bytes = self._layout.pipeline, self._settings.train.bucket_bytes
        return plan_refit(held, needed_blocks, stages, dtype, bucket_bytes, self._model.fp32_tensors)
