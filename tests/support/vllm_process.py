"""Runs a real `VllmEngine` for tests in a separate process, because vLLM patches torch."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import psutil

from nemo_ext.inference.vllm_options import vllm_environment
from tests.support.models import engine_settings

_held = {}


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


class VllmProcess:
    def __init__(self, recipe):
        self.recipe, settings = recipe, engine_settings(recipe)
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        environment = vllm_environment(settings, "127.0.0.1") | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with mock.patch.dict(os.environ, environment):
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
