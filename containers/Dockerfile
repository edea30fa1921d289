# CUDA 13.0 needs driver 580.65 or later on the host. Build from the repository's root: containers/make-sqsh.sh
FROM nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# rdma-core and the verbs providers let NCCL use InfiniBand; without them it silently falls back to sockets.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates git ibverbs-providers ibverbs-utils libibverbs1 libnuma1 librdmacm1t64 \
        python3.12-dev python3.12-venv rdma-core tesseract-ocr \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /opt/nemo-ext
COPY containers/requirements.txt containers/requirements.txt
# The list is complete and resolved, so nothing is resolved again. Transformer Engine compiles against torch.
RUN python3.12 -m venv /opt/venv \
    && pip install --no-cache-dir uv==0.13.15 \
    && grep -v '^transformer-engine-torch==' containers/requirements.txt | uv pip install --no-deps --requirements - \
    && NVTE_CUDA_ARCHS=90 uv pip install --no-deps --no-build-isolation transformer-engine-torch==2.21.0 \
    && uv pip install --no-deps megatron-bridge==0.8.0

COPY . .
RUN uv pip install --no-deps .

# enroot's NVIDIA and Mellanox hooks read the first three.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility MELLANOX_VISIBLE_DEVICES=all \
    VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0
ENTRYPOINT []
