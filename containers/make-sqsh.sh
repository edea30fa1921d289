#!/usr/bin/env bash
# Builds the image, as a file for enroot and pyxis.
set -euo pipefail
usage() {
    cat >&2 << END
usage: $0 [--no-docker] [--base IMAGE] [--quick] [OUTPUT.sqsh]
  --no-docker  build with enroot alone, in \$TMPDIR, which needs room for 40 GB
  --base       a registry's image to build on; with --no-docker, also a .sqsh file
  --quick      as install.sh takes it: for trying the image out, not for training
END
    exit 2
}
root=$(cd "$(dirname "$0")/.." && pwd)
dockerfile=$root/containers/Dockerfile
base=$(sed -n 's/^ARG BASE=//p' "$dockerfile")
with_docker=true
install_options=()
output=nemo-ext.sqsh
while (($#)); do
    case $1 in
        --no-docker) with_docker=false ;;
        --base) base=${2:?--base needs an image} && shift ;;
        --quick) install_options+=(--quick) ;;
        -*) usage ;;
        *) (($# == 1)) || usage && output=$1 ;;
    esac
    shift
done
if [[ -e "$output" ]]; then
    echo "error: $output already exists" >&2
    exit 2
elif [[ ! -w "$(dirname "$output")" ]]; then
    echo "error: cannot write into $(dirname "$output")" >&2
    exit 2
elif ! command -v enroot > /dev/null; then
    echo "error: enroot is not on the PATH" >&2
    exit 2
elif $with_docker && ! command -v docker > /dev/null; then
    echo "error: docker is not on the PATH; --no-docker builds with enroot alone" >&2
    exit 2
fi

if $with_docker; then
    docker build --file "$dockerfile" --tag nemo-ext:local \
        --build-arg "BASE=$base" --build-arg "INSTALL_OPTIONS=${install_options[*]}" "$root"
    exec enroot import --output "$output" dockerd://nemo-ext:local
fi

scratch=$(mktemp --directory)
export ENROOT_DATA_PATH=$scratch/data ENROOT_MOUNT_HOME=n
trap 'chmod -R u+rwX "$scratch"; rm -rf "$scratch"' EXIT
if [[ ! -f "$base" ]]; then
    enroot import --output "$scratch/base.sqsh" "docker://$base"
    base=$scratch/base.sqsh
fi
enroot create --name build "$base"
image=$ENROOT_DATA_PATH/build
mkdir -p "$image/opt/nemo-ext"
tar --create --directory "$root" --exclude-from "$root/.dockerignore" . | tar --extract --directory "$image/opt/nemo-ext"

cache=${UV_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uv}
mkdir -p "$cache"
# No GPU is needed. The variables that lead to a proxy or a mirror are lent to the build, and stay out of the image.
options=(--root --rw --env NVIDIA_VISIBLE_DEVICES=void --mount "${cache// /\\040}:/var/cache/uv")
for name in $(compgen -e | grep -iE '^(PIP_|UV_|MAX_JOBS$|(https?|no)_proxy$)'); do
    options+=(--env "$name")
done
options+=(--env UV_CACHE_DIR=/var/cache/uv --env UV_LINK_MODE=copy)
enroot start "${options[@]}" build /opt/nemo-ext/containers/system-packages.sh
enroot start "${options[@]}" build /opt/nemo-ext/containers/install.sh "${install_options[@]}" /opt/venv

# enroot reads an image's variables from this file.
variables=$image/etc/environment
base_path=$(sed -n 's/^PATH=//p' "$variables" | tail -n 1 | tr -d '"')
while IFS='=' read -r name value; do
    sed -i "/^$name=/d" "$variables"
    echo "$name=${value//\$PATH/${base_path:-/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin}}" >> "$variables"
done < <(sed -n 's/^ENV //p' "$dockerfile")
echo 'exec "$@"' > "$image/etc/rc" # in place of the base's entry point
enroot export --output "$output" build
