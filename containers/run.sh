#!/usr/bin/env bash
# Runs nemo-ext under plain enroot on this node: containers/run.sh IMAGE.sqsh train RECIPE [key=value...]
# The working folder and the hub's cache are mounted. MOUNTS=SOURCE:TARGET,... adds more.
set -euo pipefail
if (($# < 2)) || [[ ! -f "$1" ]]; then
    echo "usage: $0 IMAGE.sqsh COMMAND [ARGUMENT...]" >&2
    exit 2
fi
image=$1
shift

export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
mkdir -p "$HF_HOME"
IFS=, read -ra mounts <<< "${MOUNTS:-}"
options=(--rw)
for mount in "$PWD:$PWD" "$HF_HOME:$HF_HOME" "${mounts[@]}"; do
    options+=(--mount "${mount// /\\040}") # a mount is an fstab line, where a space ends a field
done
for name in "${!NCCL_@}" "${!HF_@}" "${!WANDB_@}"; do
    options+=(--env "$name")
done
# shellcheck disable=SC2016 # expanded inside the container
exec enroot start "${options[@]}" -- "$image" bash -c 'cd "$0" && exec nemo-ext "$@"' "$PWD" "$@"
