#!/usr/bin/env bash
# Runs nemo-ext under plain enroot on this node: containers/run.sh IMAGE.sqsh train RECIPE [key=value...]
# The working folder and the hub's caches are mounted. MOUNTS=SOURCE:TARGET,... adds more.
set -euo pipefail
if (($# < 2)) || [[ ! -f "$1" ]]; then
    echo "usage: $0 IMAGE.sqsh COMMAND [ARGUMENT...]" >&2
    exit 2
fi
image=$(realpath "$1")
shift

# Each by its real path, since a link would lead nowhere inside the container.
home=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
HF_HUB_CACHE=$(realpath -m "${HF_HUB_CACHE:-$home/hub}")
HF_DATASETS_CACHE=$(realpath -m "${HF_DATASETS_CACHE:-$home/datasets}")
HF_HOME=$(realpath -m "$home")
export HF_HOME HF_HUB_CACHE HF_DATASETS_CACHE
mounts=()
for folder in "$PWD" "$HF_HOME" "$HF_HUB_CACHE" "$HF_DATASETS_CACHE"; do
    mkdir -p "$folder"
    mounts+=("$folder:$folder")
done
IFS=, read -ra given <<< "${MOUNTS:-}"

options=(--rw) # libraries make caches in the home folder as they are imported
for mount in "${mounts[@]}" "${given[@]}"; do
    options+=(--mount "${mount// /\\040}") # a mount is an fstab line, where a space ends a field
done
for name in $(compgen -e | grep -E '^(NCCL_|TORCH_NCCL_|NVTE_|PYTORCH_|HF_|WANDB_|(CUDA|MELLANOX)_VISIBLE_DEVICES$)'); do
    options+=(--env "$name")
done
# shellcheck disable=SC2016 # expanded inside the container
exec enroot start "${options[@]}" -- "$image" bash -c 'cd "$0" && exec nemo-ext "$@"' "$PWD" "$@"
