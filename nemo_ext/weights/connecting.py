"""Sets up the connection over which the trainer's ranks send new weights to the inference engines."""

from collections.abc import Sequence
from datetime import timedelta

import torch

from nemo_ext.config.component_settings import TrainerSettings
from nemo_ext.config.layout import Layout
from nemo_ext.inference.engine import Engine
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.runtime.handles import Handle, Team, results
from nemo_ext.trainer.rank import Rank
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.schedule import Schedule, plan_refit


class Connector:
    """Plans the weight transfer from the trainer's ranks to the inference engines, and connects the two sides.

    The plan matches the weight slices that the ranks hold to those that an engine needs. It is made once, and is reused
    when a replica has been restarted.
    """

    def __init__(
        self, ranks: Team[Rank], settings: TrainerSettings, layout: Layout, model: Pretrained, transport: str, host: str
    ) -> None:
        """Prepares to connect the trainer's `ranks` to the inference engines, so that they can send them weights.

        `host` is the address of trainer rank 0, where the two sides meet.
        """
        self._ranks, self._settings, self._layout = ranks, settings, layout
        self._model, self._transport, self._host = model, transport, host
        self._schedule: Schedule | None = None

    def connect(self, engines: Sequence[Handle[Engine]]) -> None:
        """Connects the trainer's ranks and the engines for weight transfers, replacing any earlier connection.

        Blocks until every rank and engine has joined.
        """
        self._schedule = self._schedule or self._plan(engines[0])
        connection = Connection(
            transport=self._transport,
            host=self._host,
            port=self._ranks.call(Rank.open_refit_store, self._host)[0],
            # This is longer than the driver's own timeout, so that the driver is the one to report a hang.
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
        """Returns the schedule of which trainer rank sends which weight slices to which inference engine rank.

        One engine is asked what it needs, since all replicas are alike.
        """
        (needed_blocks,) = results([engine.submit(Engine.needed_weights)])
        held, dtype = self._ranks.call(Rank.held_weights), getattr(torch, self._settings.model.dtype)
        stages, bucket_bytes = self._layout.pipeline, self._settings.train.bucket_bytes
        return plan_refit(held, needed_blocks, stages, dtype, bucket_bytes, self._model.fp32_tensors)
