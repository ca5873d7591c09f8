#!/usr/bin/env bash
# Makes its mount namespace look like a machine with $2 GPUs and the driver in the folder $1, prints "ready", and then
# keeps the namespace alive. Run it under `unshare --mount`.
set -euo pipefail
driver=$1
gpus=$2
PATH=$PATH:/usr/sbin:/sbin
if [[ $(readlink /proc/self/ns/mnt) == "$(readlink "/proc/$PPID/ns/mnt")" ]]; then
  echo "this would change the host's mounts; run it under unshare --mount" >&2
  exit 1
fi

cover() { mount -n -t tmpfs -o mode=755 none "$1"; }

# Mesos builds the driver's volume here, and mounts it into images with all that is under it. So the tool's copy in an
# image finds the GPUs' scripts beside its own folder, as the original does.
cover /run
volume=/run/mesos/isolators/gpu/nvidia_$(<"$driver/version")
mkdir -p "$volume/scripts"
mount -n --bind "$driver/scripts" "$volume/scripts"

mkdir /run/dev
cover /run/dev
cp -a /dev/{fd,full,null,ptmx,random,stderr,stdin,stdout,tty,urandom,zero} /run/dev
for folder in pts shm; do
  mkdir "/run/dev/$folder"
  mount -n --bind "/dev/$folder" "/run/dev/$folder"
done
mknod -m 666 /run/dev/nvidiactl c 195 255
mknod -m 666 /run/dev/nvidia-uvm c 511 0
for ((minor = 0; minor < gpus; minor++)); do
  mknod -m 666 "/run/dev/nvidia$minor" c 195 "$minor"
done
mount -n --move /run/dev /dev

# This folder is on the PATH that Mesos gives a task.
cover /usr/local/sbin
ln -s "$driver"/bin/* /usr/local/sbin

# Mesos 1.11.0 reads only the cache of glibc 2.31 and earlier: the old header and its entries, and then the new header,
# its entries and its strings, with no extension after those.
cache=/run/ld.so.cache
# ldconfig saves its notes here whatever it is told.
[[ ! -d /var/cache/ldconfig ]] || cover /var/cache/ldconfig
ldconfig -X -c compat -C "$cache" "$driver/lib"
number_at() { od -An -tu4 -N4 -j"$1" "$cache"; }
new_header=$(((16 + 12 * $(number_at 12) + 7) / 8 * 8))
entries=$(number_at $((new_header + 20)))
strings=$(number_at $((new_header + 24)))
truncate --size=$((new_header + 48 + 24 * entries + strings)) "$cache"
dd if=/dev/zero of="$cache" bs=1 count=4 seek=$((new_header + 32)) conv=notrunc status=none
mount -n --bind "$cache" /etc/ld.so.cache

echo ready
exec sleep infinity
