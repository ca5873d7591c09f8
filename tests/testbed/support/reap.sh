#!/usr/bin/env bash
# Kills every process that the testbed or Mesos has given a variable naming the folder $1, once standard input closes.
# That finds executors and tasks, which leave their agent's session, and it happens even if the test itself was killed.
# Other variables do not count, since a person's own programs have the folder in KUBECONFIG or PWD.
trap '' INT TERM HUP
cat >/dev/null
groups=(/sys/fs/cgroup/*/"${1##*/}"-*)
for _ in $(seq 200); do
  find "${groups[@]}" -name freezer.state -exec sh -c 'echo THAWED >"$1"' _ {} \; 2>/dev/null
  pids=$(
    grep -lzP -- "^(TESTBED_FOLDER|MESOS_\w+)=.*\Q$1\E" /proc/[0-9]*/environ 2>/dev/null | cut -d/ -f3
    find "${groups[@]}" -name cgroup.procs -exec cat {} + 2>/dev/null
  )
  [[ -z $pids ]] && break
  # shellcheck disable=SC2086
  kill -9 $pids 2>/dev/null
  sleep 0.05
done
find "${groups[@]}" -depth -type d -delete 2>/dev/null
if [[ $2 == remove && ! -e $1/keep ]]; then rm -rf "$1"; fi
