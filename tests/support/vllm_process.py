"""Runs a real `VllmEngine` for tests in a separate process, because vLLM patches torch."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import forkserver
from types import SimpleNamespace
from unittest import mock

import psutil
import torch

from nemo_ext.compat.vllm_failures import ReplyReader
from nemo_ext.inference.vllm_options import vllm_environment
from tests.support.models import engine_settings

_held = {}
_SLOW_IMPORTS = [
    "nemo_ext.inference.vllm_engine",
    "vllm.entrypoints.llm",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.qwen3_vl_moe",
    __name__,
]


@cache
def _fork_server():
    """Returns a fork server that imports vLLM once. It is apart from the trainer ranks' one, which has Megatron."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(_SLOW_IMPORTS)
    return server


def _create(settings):
    from nemo_ext.inference.vllm_engine import VllmEngine

    _held["engine"] = VllmEngine(settings)


def _call(method, *args):
    return getattr(_held["engine"], method)(*args)


def given_logprobs(trajectories):
    """Returns vLLM's log-probs for the target tokens of given trajectories, which it need not have sampled.

    Call it through `VllmProcess.run`, since it uses the engine of that process.
    """
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": each.token_ids.tolist()} for each in trajectories]
    outputs = _held["engine"]._llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return [
        [output.prompt_logprobs[place][each.token_ids[place]].logprob for place in each.is_target.nonzero()[0]]
        for output, each in zip(outputs, trajectories, strict=True)
    ]


def break_second_rank(method, error):
    """Makes a method of the second vLLM worker raise `error`. Call it through `VllmProcess.run`."""

    def patch(worker):
        if worker.rank == 1:
            setattr(worker, method, mock.Mock(side_effect=error))

    _held["engine"]._llm.collective_rpc(patch)


def always_accept_drafts_of(token_ids):
    """Breaks the verification of drafts for some tokens, or for none. Call it through `VllmProcess.run`."""
    from nemo_ext.compat.vllm_drafts import replace_rejection_sampling
    from nemo_ext.inference.speculation.verification import accept_matching_drafts

    def accept_too_many(sampled, inputs, starts, most_drafts):
        drafts = inputs.roll(-1)
        is_forced = torch.isin(drafts, drafts.new_tensor(token_ids))
        is_forced[starts[1:] - 1] = False  # a sequence's last row has no draft
        return accept_matching_drafts(torch.where(is_forced, drafts, sampled), inputs, starts, most_drafts)

    replace_rejection_sampling(accept_too_many)


def error_when_a_remote_rank_goes():
    """Returns the error of waiting for a silent rank on another node, while a second one's connection closes.

    The ranks are vLLM's real queues over loopback. Call it through `VllmProcess.run`, where vLLM is imported already.
    """
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    writers = [MessageQueue(1, 0, connect_ip="127.0.0.1") for _ in range(2)]
    readers = [MessageQueue.create_from_handle(writer.export_handle(), 0) for writer in writers]
    for queue in (*writers, *readers):
        queue.wait_until_ready()
    replies = ReplyReader(SimpleNamespace(response_mqs=readers, is_failed=False))
    writers[1].remote_socket.close(0)
    try:
        replies.next_reply(0, timeout=30)
    except RuntimeError as error:
        return str(error)


class VllmProcess:
    def __init__(self, recipe):
        self.recipe, settings = recipe, engine_settings(recipe)
        environment = vllm_environment(settings, "127.0.0.1") | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        # The V2 model runner takes other environment variables, which vLLM must find when it is first imported.
        method = "spawn" if recipe.cluster.has_gpus or recipe.rollout.needs_v2_runner else "forkserver"
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context(method))
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(forkserver, "connect_to_new_process", _fork_server().connect_to_new_process),
        ):
            self.run(_create, settings)

    def run(self, function, *args):
        return self._pool.submit(function, *args).result(120)

    def __getattr__(self, method):
        return lambda *args: self.run(_call, method, *args)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._pool._processes.values():
            for worker in psutil.Process(process.pid).children(recursive=True):
                worker.kill()
            process.kill()
        self._pool.shutdown()
