#!/usr/bin/env bash
# Installs cloudpickle, which the Python package needs, into the folder $1/cloudpickle.
set -euo pipefail
rm -rf "${1:?}/cloudpickle"
python3 -m pip install -q --target "$1/cloudpickle" 'cloudpickle>=3,<4'
