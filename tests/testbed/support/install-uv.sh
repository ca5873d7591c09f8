#!/usr/bin/env bash
# Downloads the real wheels that the tests' package index serves into the folder $1/uv, and unpacks uv there.
set -euo pipefail
folder=${1:?}/uv
rm -rf "$folder"
mkdir -p "$folder"/{bin,wheels}
# uv's version is the one in build_environment/uv_download.py.
python3 -m pip download -q --no-deps --only-binary=:all: -d "$folder/wheels" \
  --platform "manylinux_2_17_$(uname -m)" uv==0.14.0 setuptools==80.9.0
unzip -qj "$folder"/wheels/uv-*.whl '*/scripts/uv' -d "$folder/bin"
chmod +x "$folder/bin/uv"
