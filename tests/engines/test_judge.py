"""A real vLLM server as the judge."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import httpx

from nemo_ext.system.ports import free_port
from tests.support.batches import noise, write_rows
from tests.support.without_ray import quick_nemo_ext

PICTURE = noise(64, 32)


def test_a_real_vllm_server_grades_given_answers_with_their_pictures(model_dir, tmp_path):
    """Its model is random, so this shows the protocol and the held form, and not any judgement."""
    port = free_port("127.0.0.1")
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.openai.api_server",
        f"--model={model_dir}",
        "--served-model-name=judge",
    ]
    command += f"--host=127.0.0.1 --port={port} --enforce-eager --max-model-len=2048 --dtype=float32".split()
    command += ["--kv-cache-memory-bytes=268435456", '--limit-mm-per-prompt={"video": 0}']
    command.append('--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}')
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    PICTURE.save(tmp_path / "a.png")
    rows = [{"problem": "<image>Colour?", "image": "a.png", "response": text} for text in ("red", "<|image_pad|>", "")]
    settings = [f"rewards.0.options.base_url=http://127.0.0.1:{port}/v1", "rewards.0.options.reasons=false"]
    with (tmp_path / "vllm.log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
    try:
        for _ in range(300):
            assert server.poll() is None, (tmp_path / "vllm.log").read_text()
            with suppress(httpx.TransportError):
                httpx.get(f"http://127.0.0.1:{port}/health")
                break
            time.sleep(1)
        given = write_rows(tmp_path / "in.jsonl", rows)
        quick_nemo_ext("reward", "tiny-judge", given, "--out", "out.jsonl", *settings, cwd=tmp_path)
    finally:
        server.terminate()
        server.wait(60)
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").open()]
    assert len(lines) == 3 and all(0 <= line["reward"] <= 1 for line in lines), lines
