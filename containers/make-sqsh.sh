#!/usr/bin/env bash
# Builds the image with Docker and converts it for enroot: containers/make-sqsh.sh [OUTPUT.sqsh]
set -euo pipefail
output=${1:-nemo-ext.sqsh}
root=$(dirname "$0")/..

if [[ -e "$output" ]]; then
    echo "error: $output already exists" >&2
    exit 2
fi
docker build --file "$root/containers/Dockerfile" --tag nemo-ext:local "$root"
enroot import --output "$output" dockerd://nemo-ext:local
