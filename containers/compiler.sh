#!/usr/bin/env bash
# The C++ compiler for Transformer Engine's bindings, as install.sh names it in CXX. Each of their files includes all of
# torch's headers, so those are precompiled once, in $HEADER_FOLDER, with the flags of the first file.
set -euo pipefail
[[ " $* " == *" -c "* ]] || exec "$REAL_CXX" "$@"

header=$HEADER_FOLDER/torch.h
flags=()
arguments=("$@")
while (($#)); do
    case $1 in
        -o | -MF) shift ;; # and the file that each names
        -c | -MMD | *.cpp) ;;
        *) flags+=("$1") ;;
    esac
    shift
done

(
    flock 9
    if [[ ! -e "$header.gch" ]]; then
        printf '#include <%s>\n' torch/extension.h ATen/cuda/CUDAContext.h > "$header"
        "$REAL_CXX" "${flags[@]}" "$OPTIMISATION" -x c++-header "$header" -o "$header.gch"
    fi
) 9> "$HEADER_FOLDER/lock"
exec "$REAL_CXX" -include "$header" "${arguments[@]}" "$OPTIMISATION"
