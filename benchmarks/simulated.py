"""Simulated inference engines and trainer ranks for `benchmarks.scale`.

They compute nothing, and sleep for the time that Qwen3-VL-30B-A3B is modelled to take on H100s.
"""

import threading
import time
from collections import deque
from dataclasses import dataclass
from itertools import count

import numpy as np

from nemo_ext.core.trajectory import Completion
from nemo_ext.inference.decoding_engine import DecodingEngine
from nemo_ext.inference.engine import Request, Usage
from nemo_ext.inference.interface import Sampling, Seed
from nemo_ext.trainer.micro_batch import TargetScores, UpdateReport

PROMPT_TOKENS, GROUP_SIZE, LONGEST = 855, 8, 16_384
_LOG_MEAN, _LOG_DEVIATION = 7.95, 0.8  # of answer lengths; clipped at LONGEST, their mean is 3,800 tokens


@dataclass(frozen=True)
class Hardware:
    """The assumed speeds and sizes from which the simulation computes its times, for Qwen3-VL-30B-A3B on H100s.

    An inference replica has two GPUs. Decoding is modelled as limited by their memory bandwidth.
    """

    speed: float = 1.0  # modelled seconds per real second
    refit_seconds: float = 2.0
    rebuilds_caches: bool = True  # whether unfinished answers are prefilled again after a weight update
    bytes_per_second: float = 2 * 2.5e12  # the memory bandwidth of a replica's two GPUs
    least_iteration_seconds: float = 0.004  # the shortest time that a decode iteration can take
    dense_bytes: float = 3e9  # the weights outside the experts, which every iteration reads
    expert_bytes: float = 58e9  # the experts' weights, of which one token uses a sixteenth
    cache_bytes_per_token: int = 98_304  # in the KV cache
    cache_tokens: int = 520_000  # the KV cache's capacity with rollout.gpu_memory=0.7
    slots: int = 256  # the most sequences that a replica decodes at once
    prefill_tokens_per_second: float = 100_000
    training_gpu_seconds_per_token: float = 336e-6  # at 100 TFLOP/s, with recompute and the old log-probs

    def iteration_seconds(self, contexts):
        """Returns the modelled seconds of one decode iteration, for sequences of the lengths in `contexts`."""
        weights = self.dense_bytes + self.expert_bytes * (1 - (15 / 16) ** len(contexts))
        read = weights + contexts.sum() * self.cache_bytes_per_token
        return max(read / self.bytes_per_second, self.least_iteration_seconds)


def answer_length(seed):
    """Returns the token count of the simulated answer with this seed, from a clipped log-normal distribution."""
    random = np.random.default_rng([seed.value, seed.index])
    return int(np.clip(random.lognormal(_LOG_MEAN, _LOG_DEVIATION), 1, LONGEST))


class SimulatedEngine(DecodingEngine):
    """An inference engine that returns random tokens, after sleeping for the time that decoding is modelled to take.

    Requests run in order of arrival, as many at once as fit its sequence limit and its KV cache. A group's prompt is
    stored and prefilled only once.
    """

    def __init__(self, hardware):
        super().__init__()
        self._hardware, self._random = hardware, np.random.default_rng(0)
        self._lengths = {}  # each answer's final length in tokens, by request id
        # The table has a row for each request in `_ids`. Its columns are the tokens generated before the last pause,
        # the tokens generated since, the answer's final length, and whether the request is in the KV cache.
        self._ids, self._table = [], np.zeros((0, 4), np.int64)

    def _start(self, requests):
        rows = []
        for request in requests:
            length = self._lengths.setdefault(request.id, answer_length(request.seed))
            before = LONGEST - request.sampling.max_new_tokens
            rows.append((before, 0, length, before > 0 and not self._hardware.rebuilds_caches))
            self._ids.append(request.id)
        self._table = np.concatenate([self._table, np.array(rows, np.int64).reshape(-1, 4)])

    def _decode(self, deadline, usage):
        start = time.monotonic()
        finished, seconds = self.work(max(deadline - start, 0) * self._hardware.speed, usage)
        time.sleep(max(start + seconds / self._hardware.speed - time.monotonic(), 0))
        return finished

    def work(self, budget, usage):
        """Simulates about `budget` modelled seconds of decoding, without sleeping, and adds the work to `usage`.

        Returns the completions that finished, by request id, and the modelled seconds that passed.
        """
        hardware, finished, spent = self._hardware, {}, 0.0
        while self._ids and spent <= budget:
            before, new, length, is_cached = self._table.T
            stored = before + new + PROMPT_TOKENS // GROUP_SIZE
            running = min(int(np.searchsorted(stored.cumsum(), hardware.cache_tokens)), hardware.slots)
            is_cached[running:] = False
            seconds = stored[:running][is_cached[:running] == 0].sum() / hardware.prefill_tokens_per_second
            is_cached[:running] = True

            each = hardware.iteration_seconds((before + new)[:running] + PROMPT_TOKENS)
            missing = (length - before - new)[:running]
            iterations = int(min(missing.min(), max((budget - spent - seconds) // each, 0) + 1))
            new[:running] += iterations
            seconds += iterations * each
            spent += seconds
            usage.add(Usage(iterations, iterations * running, running * seconds / hardware.speed))
            for row in np.flatnonzero(missing == iterations)[::-1]:
                request = self._ids.pop(row)
                finished[request] = self._completion(new[row], truncated=self._lengths.pop(request) == LONGEST)
                self._table = np.delete(self._table, row, axis=0)
        return finished, spent

    def _interrupt(self):
        rows = zip(self._ids, self._table[:, 1], strict=True)
        unfinished = {request: self._completion(new, truncated=False) for request, new in rows if new}
        self._ids, self._table = [], self._table[:0]
        return unfinished

    def _completion(self, tokens, truncated):
        ids = self._random.integers(40, 200, tokens)
        return Completion(ids, np.zeros(tokens, np.float32), truncated, self.weight_version)

    def _clear_caches(self, *_):
        """Does nothing. The time of a weight update is spent in `SimulatedRank.refit` instead."""

    needed_weights = connect = receive_weights = _clear_caches


def tokens_per_second_when_full(hardware):
    """Returns the modelled throughput of a replica that always has requests waiting and never changes its weights."""
    engine, numbers, seconds, usages = SimulatedEngine(hardware), count(), 0.0, deque(maxlen=3000)
    sampling = Sampling(LONGEST, (), ())
    for _ in range(4000):
        new = [next(numbers) for _ in range(2 * hardware.slots - len(engine._ids))]
        engine._start([Request(number, None, sampling, Seed(number)) for number in new])
        usage = Usage()
        _, seconds = engine.work(1, usage)
        usages.append((usage.tokens, seconds))
    tokens, seconds = np.sum(usages, axis=0)
    return tokens / seconds


class EngineHost:
    """A worker that holds many simulated engines in one multi-threaded Ray actor.

    Each call carries a sequence number, its ticket, which keeps the calls to each engine in order.
    """

    def __init__(self, hardware, engines):
        self._engines = [SimulatedEngine(hardware) for _ in range(engines)]
        self._turns = [threading.Condition() for _ in range(engines)]
        self._served = [0] * engines

    def call(self, index, ticket, method, *args):
        """Waits for the earlier calls to engine `index`, then calls `method` on it and returns the result."""
        with self._turns[index]:
            self._turns[index].wait_for(lambda: self._served[index] == ticket)
            outcome = getattr(self._engines[index], method.__name__)(*args)
            self._served[index] += 1
            self._turns[index].notify_all()
        return outcome


class HostedReplica:
    """The driver's handle on one simulated engine in an `EngineHost`, which also acts as that engine's replica."""

    def __init__(self, host, index):
        self.name, self.engine = f"{host.name}, engine {index}", self
        self._host, self._index, self._tickets = host, index, count()

    def submit(self, method, *args):
        """Starts a call of `method` on the engine, to run after all earlier calls, and returns without waiting."""
        return self._host.submit(EngineHost.call, self._index, next(self._tickets), method, *args)

    def is_alive(self):
        """Returns True, since a simulated replica never fails."""
        return True


class SimulatedRank:
    """A fake trainer rank that receives real micro-batches, and sleeps for the time that `gpus` GPUs would need."""

    def __init__(self, hardware, gpus):
        self._hardware, self._gpus = hardware, gpus

    def update(self, batches, *_):
        """Sleeps for the modelled time of training on the micro-batches, and reports only their target count."""
        tokens = sum(len(batch.pack.token_ids) for batch in batches)
        time.sleep(tokens * self._hardware.training_gpu_seconds_per_token / self._gpus / self._hardware.speed)
        return UpdateReport(np.zeros((0, 0)), targets=sum(len(batch.pack.target_ids) for batch in batches))

    def logprobs(self, packs, *_):
        """Returns a log-prob of zero for every target token, at once."""
        return [TargetScores(np.zeros(len(pack.target_ids), np.float32)) for pack in packs]

    def refit(self, only_changes):
        """Sleeps for the modelled time of sending the weights to the engines."""
        time.sleep(self._hardware.refit_seconds / self._hardware.speed)

    def peak_memory(self):
        """Returns no memory metrics."""
        return {}
