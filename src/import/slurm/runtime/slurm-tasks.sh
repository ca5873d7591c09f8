#!/usr/bin/env bash
# slurm-tasks NODE FIRST_TASK COUNT COMMAND...: runs srun's tasks on this node, and exits with their highest code.

export SLURM_NODEID=$1 SLURMD_NODENAME=${GPUJOB_HOST:-$HOSTNAME} PATH=$GPUJOB_SLURM/bin:$PATH
first=$2 count=$3
shift 3
SLURM_GTIDS=$(seq -s, "$first" $((first + count - 1)))
export SLURM_GTIDS

# Leaves a task its own GPUs, out of those that this node was given.
bind_gpus() {
  local name=CUDA_VISIBLE_DEVICES gpus
  if [[ $ROCR_VISIBLE_DEVICES && ! $CUDA_VISIBLE_DEVICES ]]; then name=ROCR_VISIBLE_DEVICES; fi
  IFS=, read -ra gpus <<<"${!name:-$(seq -s, 0 $((GPUJOB_GPUS - 1)))}"
  local IFS=,
  export "$name=${gpus[*]:SLURM_LOCALID*SLURM_GPUS_PER_TASK:SLURM_GPUS_PER_TASK}"
}

label() {
  trap '' TERM
  local line
  while IFS= read -r line || [[ $line ]]; do printf '%s: %s\n' "$SLURM_PROCID" "$line"; done
}

become_task() {
  export SLURM_LOCALID=$1 SLURM_PROCID=$((first + $1)) SLURM_TASK_PID=$BASHPID
  shift
  local output error
  # What a shell starts in the background ignores these two.
  trap - INT QUIT
  if [[ $SLURM_GPUS_PER_TASK ]] && ((GPUJOB_GPUS > 0)); then bind_gpus; fi
  if ((SLURM_PROCID > 0)); then exec </dev/null; fi
  if [[ $GPUJOB_SRUN_OUTPUT ]]; then
    output=$(SBATCH_OPEN_MODE=append slurm-file "$GPUJOB_SRUN_OUTPUT") || exit
    exec > >(trap '' TERM && exec tee -a -- "$output")
  fi
  if [[ $GPUJOB_SRUN_ERROR$GPUJOB_SRUN_OUTPUT ]]; then
    error=$(SBATCH_OPEN_MODE=append slurm-file "${GPUJOB_SRUN_ERROR:-$GPUJOB_SRUN_OUTPUT}") || exit
    exec 2> >(trap '' TERM && exec tee -a -- "$error" >&2)
  fi
  if [[ $GPUJOB_SRUN_LABEL ]]; then exec > >(label) 2> >(label >&2); fi
  # srun also looks for its program in the working directory.
  if [[ $1 != */* && -f $1 ]] && ! type -P "$1" >/dev/null; then exec "./$1" "${@:2}"; fi
  exec "$@"
}

# When the whole job is stopped, the tasks have had their own SIGTERM, and a second one could cut a checkpoint short.
# shellcheck disable=SC2317,SC2329
pass_on() {
  if [[ $1 == TERM ]] && sleep 0.3 && [[ -e $GPUJOB_SLURM/stopping ]]; then return; fi
  kill -s "$1" "${!running[@]}" 2>/dev/null
}

running=() highest=0
for signal in HUP INT QUIT TERM USR1 USR2 ALRM URG XCPU; do
  # shellcheck disable=SC2064
  trap "pass_on $signal" $signal
done
for ((task = 0; task < count; task++)); do
  become_task $task "$@" <&0 &
  running[$!]=$((first + task))
done
while ((${#running[@]} > 0)); do
  sleep 0.2
  for pid in "${!running[@]}"; do
    if kill -0 "$pid" 2>/dev/null; then continue; fi
    wait "$pid"
    code=$?
    if ((code > 0)) && [[ ! -e $GPUJOB_SLURM/stopping ]]; then
      echo "srun: $SLURMD_NODENAME: task ${running[pid]} exited with code $code" >&2
    fi
    unset "running[pid]"
    if ((code > 0 && highest == 0)) && [[ $GPUJOB_SRUN_KILL ]]; then kill "${!running[@]}" 2>/dev/null; fi
    if ((code > highest)); then highest=$code; fi
  done
done
exit "$highest"
