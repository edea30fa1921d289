"""A patch that makes vLLM's worker send a step's expert routing as one array.

vLLM pickles an array for each request in each step, on the path between one forward pass and the next. Importing this
module does not import vLLM.
"""

from typing import Any

import numpy as np

NEEDED_BY = {"vllm": "==0.32.*"}


def send_routes_as_one_array() -> None:
    """Makes the vLLM worker in this process pickle all requests' routes of a step together."""
    from vllm.distributed.aux_output_connector.worker import PendingAuxOutput

    process_output = PendingAuxOutput.process_output
    PendingAuxOutput.process_output = lambda pending: _StepRoutes(process_output(pending))


class _StepRoutes(dict[str, Any]):
    """vLLM's `AuxRequestOutput` of each request in one step, by request id, which are pickled together."""

    def __reduce__(self) -> tuple[Any, ...]:
        if not self:
            return dict, ()
        rows = [output.rows for output in self.values()]
        joined = np.concatenate(rows)
        starts = [int(output.token_start) for output in self.values()]
        # As bytes, since a large array would arrive as a view of a message buffer, and the engine keeps these rows.
        return _split, (list(self), starts, list(map(len, rows)), joined.tobytes(), joined.dtype, joined.shape)


def _split(
    request_ids: list[str], starts: list[int], counts: list[int], data: bytes, dtype: np.dtype, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Returns each request's `AuxRequestOutput`, from its first position and its number of rows in `data`."""
    from vllm.distributed.aux_output_connector.connector import AuxRequestOutput

    joined, outputs, row = np.frombuffer(data, dtype).reshape(shape), {}, 0
    for request_id, start, count in zip(request_ids, starts, counts, strict=True):
        outputs[request_id] = AuxRequestOutput(start, joined[row : row + count])
        row += count
    return outputs
