# shellcheck shell=bash
# Sourced by the installers. make_environment DIR leaves a Python 3.12 environment in DIR, and the path of uv in $uv.

is_python_312() { "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; }

find_python() {
    local pyenv_root
    pyenv_root=$(pyenv root 2>/dev/null || echo "${PYENV_ROOT:-$HOME/.pyenv}")
    # An inactive pyenv version is on the PATH only as a shim that fails.
    for candidate in "${PYTHON:-python3.12}" python3 "$pyenv_root"/versions/3.12*/bin/python; do
        if is_python_312 "$candidate"; then
            "$candidate" -c 'import sys; print(sys.executable)'
            return
        fi
    done
    echo 3.12 # uv downloads it
}

make_environment() {
    uv=$(command -v uv || true)
    if [ -z "$uv" ]; then
        uv=$1/uv/bin/uv
        [ -x "$uv" ] || python3 -m pip install --quiet --target "$1/uv" uv==0.13.15
    fi
    is_python_312 "$1/bin/python" || "$uv" venv --allow-existing --python "$(find_python)" "$1"
}
