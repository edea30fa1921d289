# CUDA 13.0 needs driver 580.65 or later on the host. Build from the repository's root: containers/make-sqsh.sh
# The base has no cuDNN: the one copy is pip's.
ARG BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04
FROM $BASE

COPY containers/system-packages.sh /opt/nemo-ext/containers/
RUN /opt/nemo-ext/containers/system-packages.sh

WORKDIR /opt/nemo-ext
COPY . .
ARG INSTALL_OPTIONS=
# The cache keeps the wheels, and Transformer Engine's compiled bindings, from one build to the next.
# hadolint ignore=SC2086
RUN --mount=type=cache,target=/root/.cache/uv UV_LINK_MODE=copy containers/install.sh $INSTALL_OPTIONS /opt/venv

# make-sqsh.sh --no-docker takes the image's variables from these lines too. enroot's NVIDIA hook reads the last two.
ENV PATH=/opt/venv/bin:$PATH
ENV VIRTUAL_ENV=/opt/venv
ENV VLLM_NO_USAGE_STATS=1
ENV RAY_USAGE_STATS_ENABLED=0
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT []
