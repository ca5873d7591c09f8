#!/usr/bin/env bash
# Builds the stand-in for NVIDIA's driver into the folder $1/nvidia. Needs a C compiler and a static glibc.
set -euo pipefail
cd "$(dirname "$0")"
out=$1/nvidia
rm -rf "$out"
mkdir -p "$out"/{bin,lib,compat}
version=$(sed -n 's/^#define DRIVER_VERSION "\(.*\)"/\1/p' driver.h)
echo "$version" >"$out/version"

compile() { "${CC:-cc}" -O1 -Wall -Wextra -s "$@"; }

# As in a real driver, the library needs glibc, its file has the version, and the name that programs ask for is a link.
library() { # FOLDER NAME VERSION ARGUMENT...
  compile -shared -fPIC -Wl,--no-as-needed -Wl,-soname,"$2.so.1" -o "$out/$1/$2.so.$3" "${@:4}"
  ln -s "$2.so.$3" "$out/$1/$2.so.1"
}

library lib libnvidia-ml "$version" nvml.c
library lib libcuda "$version" cuda.c -DORIGIN='"host"' -DCUDA_VERSION=13000
library compat libcuda 570.124.06 cuda.c -DORIGIN='"compat"' -DCUDA_VERSION=12080
compile -static -o "$out/bin/nvidia-smi" nvidia-smi.c script.c
compile -o "$out/bin/load-cuda" load-cuda.c -ldl
