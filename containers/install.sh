#!/usr/bin/env bash
# Builds the image's Python environment in FOLDER, and proves that it loads. Needs a C++ compiler, but no GPU.
set -euo pipefail
usage() {
    cat >&2 << END
usage: $0 [--editable] [--quick] [--extra REQUIREMENTS.txt] FOLDER
  --editable  use nemo-ext from this checkout, and add what its tests need
  --quick     for a machine that will not train: leave Transformer Engine's bindings unoptimised, DeepEP out,
              and vLLM's GPU kernels to be compiled when they are first used
  --extra     your own pip packages (default: containers/extra-requirements.txt)
END
    exit 2
}
here=$(cd "$(dirname "$0")" && pwd)
root=$(dirname "$here")
editable=false
quick=false
extra=$here/extra-requirements.txt
while (($# > 1)); do
    case $1 in
        --editable) editable=true ;;
        --quick) quick=true ;;
        --extra) extra=$2 && shift ;;
        *) usage ;;
    esac
    shift
done
[[ $# == 1 && $1 != -* ]] || usage
if [[ ! -f "$extra" ]]; then
    echo "error: $extra does not exist" >&2
    exit 2
fi
extra=$(realpath "$extra")
folder=$(realpath --canonicalize-missing "$1")
compiler=$(command -v "${CXX:-c++}") || {
    echo "error: Transformer Engine's bindings need a C++ compiler, and there is no ${CXX:-c++}" >&2
    exit 2
}

# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"
make_environment "$folder"
export PATH=$folder/bin:$PATH # for ninja, without which one file is compiled at a time
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$root" # uv splits the name of a requirements file at spaces
install=("$uv" pip install --python "$folder/bin/python")
# An image's root is read-only or thrown away, so without this every worker of every job would compile Python anew.
$editable && [[ -z "${PYTHONDONTWRITEBYTECODE:-}" ]] || install+=(--compile-bytecode)

# The list is complete and resolved, so nothing is resolved again.
bindings=$(grep '^transformer-engine-torch==' containers/requirements.txt)
grep -vFx "$bindings" containers/requirements.txt | "${install[@]}" --no-deps --requirements -

optimisation=-O3
! $quick || optimisation=-O0
# The headers come from the wheels above. uv caches the result, under a key that the setting is part of.
CXX=$here/compiler.sh REAL_CXX=$compiler HEADER_FOLDER=$scratch OPTIMISATION=$optimisation \
    MAX_JOBS=${MAX_JOBS:-$(nproc)} NVTE_CUDA_ARCHS=90 NVTE_BUILD_USE_NVIDIA_WHEELS=1 NVTE_PYTORCH_FORCE_BUILD=TRUE \
    "${install[@]}" --no-deps --no-build-isolation "$bindings" \
    --config-setting "built-with=$(grep '^torch==' containers/requirements.txt) $optimisation"
"${install[@]}" --no-deps megatron-bridge==0.8.0

if $editable; then
    "${install[@]}" --no-deps --editable .
    "${install[@]}" --constraints constraints.txt hypothesis pytest pytest-xdist
else
    "${install[@]}" --no-deps --reinstall-package nemo-ext .
fi
if grep -qv '^\s*\(#\|$\)' "$extra"; then
    cp containers/requirements.txt "$scratch/pins.txt"
    cat requirements/overrides.txt containers/overrides.txt > "$scratch/overrides.txt"
    # From the file's own folder, where its relative paths start.
    "${install[@]}" --directory "$(dirname "$extra")" --requirements "$(basename "$extra")" \
        --constraints "$scratch/pins.txt" --overrides "$scratch/overrides.txt"
fi

packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp containers/wheel_cuda_libraries.py "$packages/"
echo 'import wheel_cuda_libraries' > "$packages/wheel_cuda_libraries.pth"

export VLLM_NO_USAGE_STATS=1 FLASHINFER_WORKSPACE_BASE=$scratch
if ! $quick; then
    # Or each job compiles them as it starts. `vllm download-kernels` runs the same, but only where there is a GPU.
    "${install[@]}" pip
    python -m flashinfer download-kernels
    containers/deepep.sh "$folder"
fi
python containers/check.py
