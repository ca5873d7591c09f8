#!/usr/bin/env bash
# Installs etcd, the Kubernetes programs, an S3 server and Mesos 1.11.0 into the folder $1. Needs a C++ compiler.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
home=$1
mesos_sha256=1d376f20bca6d05ee8b90c1c123a452b28753497ccc2f1c80ea3ac94c12e8f6e
rm -rf "${home:?}"/{bin,lib,tools,oldest,s3,legacy,unpacked,rattler}
mkdir -p "$home"/{bin,lib}

create() { # PREFIX PACKAGE...
  local tool
  for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
      "$tool" create -qy --override-channels -c conda-forge -p "$@"
      return
    fi
  done
  [[ -d $home/rattler ]] || python3 -m pip install -q --target "$home/rattler" 'py-rattler>=0.15,<1'
  PYTHONPATH=$home/rattler python3 "$here/create_environment.py" "$@"
}

# Two environments: the Mesos library wants OpenSSL 1.0, which nothing current can share.
create "$home/tools" kubernetes-server=1.34 kubernetes-client=1.34 etcd openssl subversion cyrus-sasl \
  "kubernetes-helm>=4" kustomize lua
create "$home/legacy" python=2.7 openssl=1.0.2 libcurl pip=20.1.1
# The oldest Kubernetes that the chart supports.
create "$home/oldest" kubernetes-server=1.29
create "$home/s3" "seaweedfs>=4.18"

# Apache's own package holds the whole master and agent. It has no setup.py, so pip fails after it has checked the
# hash and unpacked it.
echo "mesos.scheduler===1.11.0.linux-x86_64 --hash=sha256:$mesos_sha256" >"$home/mesos.txt"
"$home/legacy/bin/pip" download --no-deps --no-clean -r "$home/mesos.txt" -b "$home/unpacked" -d "$home/unpacked" \
  >"$home/pip.log" 2>&1 || true
library=$(find "$home/unpacked" -name _scheduler.so || true)
[[ -n $library ]] || { cat "$home/pip.log" >&2; exit 1; }
mv "$library" "$home/lib/libmesos.so"
rm -rf "$home/unpacked"

# conda-forge numbers three libraries differently from the distribution that Mesos was built on.
ln -s "$home/tools/lib/libsvn_delta-1.so.0" "$home/lib/libsvn_delta-1.so.1"
ln -s "$home/tools/lib/libsvn_subr-1.so.0" "$home/lib/libsvn_subr-1.so.1"
ln -s "$home/tools/lib/libsasl2.so.3" "$home/lib/libsasl2.so.2"
ln -s "$home"/tools/bin/{etcd,kube-apiserver,kube-controller-manager,kube-scheduler,kubectl,openssl,helm,kustomize,lua} "$home/bin/"
ln -s "$home/s3/bin/weed" "$home/bin/"
ln -s "$home/oldest/bin/kube-apiserver" "$home/bin/kube-apiserver-1.29"
ln -s "$home/tools/bin/kube-apiserver" "$home/bin/kube-apiserver-1.34"
"${CXX:-c++}" -O1 -std=c++17 -fPIC -pthread "$here/mesos-node.cpp" -o "$home/bin/mesos-node" \
  -L"$home/lib" -L"$home/legacy/lib" -Wl,--no-as-needed -lmesos -lpython2.7 \
  -Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,"$home/lib:$home/legacy/lib:$home/tools/lib"
