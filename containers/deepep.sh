#!/usr/bin/env bash
# Compiles DeepEP for H100s into the environment in FOLDER, and proves that it loads. install.sh runs this.
# Needs the CUDA toolkit and InfiniBand's headers, but no GPU. Without them, it says so and installs nothing.
set -euo pipefail
[[ $# == 1 && -x $1/bin/python ]] || {
    echo "usage: $0 FOLDER, where FOLDER is an environment that install.sh has built" >&2
    exit 2
}
folder=$(realpath "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
# The last commit of DeepEP 1. DeepEP 2 needs NCCL 2.30.4, which is newer than torch's.
commit=567632dd59810d77b3cc05553df953cc0f779799
repository=${DEEPEP_REPOSITORY:-https://github.com/deepseek-ai/DeepEP}
export CUDA_HOME=${CUDA_HOME:-/usr/local/cuda}

leave_out() {
    echo "note: DeepEP is left out, so parallel.dispatcher=deepep will be refused: $1" >&2
    exit 0
}
[[ $("$CUDA_HOME/bin/nvcc" --version 2> /dev/null) == *"release 13."* ]] ||
    leave_out "CUDA_HOME ($CUDA_HOME) has no nvcc of CUDA 13"
"${CXX:-c++}" -E -x c++ - <<< '#include <infiniband/mlx5dv.h>' &> /dev/null ||
    leave_out "infiniband/mlx5dv.h is missing, which libibverbs-dev has"

# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
make_environment "$folder"
# CUDA 13 moved the headers that NVSHMEM includes into cccl/. The stub stands in for the driver's library. uv caches the
# result under a key that the setting is part of, since the result holds the path of this environment's NVSHMEM.
PATH=$folder/bin:$PATH TORCH_CUDA_ARCH_LIST=9.0 MAX_JOBS=${MAX_JOBS:-$(nproc)} \
    CPATH=$CUDA_HOME/include/cccl${CPATH:+:$CPATH} LIBRARY_PATH=$CUDA_HOME/lib64/stubs${LIBRARY_PATH:+:$LIBRARY_PATH} \
    "$uv" pip install --python "$folder/bin/python" --no-deps --no-build-isolation --compile-bytecode \
    "deep-ep @ git+$repository@$commit" \
    --config-setting "built-with=$(grep '^torch==' "$root/containers/requirements.txt") $folder"

driver=$(mktemp --directory)
trap 'rm -rf "$driver"' EXIT
ln -s "$CUDA_HOME/lib64/stubs/libcuda.so" "$driver/libcuda.so.1"
# The image's base may have no driver. Megatron catches a failed import of DeepEP, so it is asked what it found.
LD_LIBRARY_PATH=$driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} "$folder/bin/python" -c '
import deep_ep, deep_ep_cpp
from megatron.core.transformer.moe import fused_a2a
assert fused_a2a.HAVE_DEEP_EP and fused_a2a.EventHandle, "Megatron-Core did not find DeepEP"
print("Megatron-Core loads DeepEP")'
