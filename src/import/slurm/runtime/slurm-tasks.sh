#!/usr/bin/env bash
# slurm-tasks FOLDER NODE FIRST_TASK COUNT COMMAND...: runs srun's tasks on this node, and exits with their highest code.
#
# In FOLDER it finds the files stdin, signal.NAME and abort, and leaves ended and failed as soon as one task has.

readonly _kill_wait_seconds=30
_folder=$1 _first=$3 _count=$4
export SLURM_NODEID=$2 SLURMD_NODENAME=${GPUJOB_HOST:-$HOSTNAME} PATH=$GPUJOB_SLURM/bin:$PATH
export SLURM_TMPDIR=$GPUJOB_SCRATCH/tmp SLURMTMPDIR=$GPUJOB_SCRATCH/tmp
shift 4
SLURM_GTIDS=$(seq -s, "$_first" $((_first + _count - 1)))
export SLURM_GTIDS

# Leaves a task its own GPUs, out of those that this node was given.
bind_gpus() {
  local _name=CUDA_VISIBLE_DEVICES _gpus IFS=,
  if [[ $ROCR_VISIBLE_DEVICES && ! $CUDA_VISIBLE_DEVICES ]]; then _name=ROCR_VISIBLE_DEVICES; fi
  read -ra _gpus <<<"${!_name:-$(seq -s, 0 $((GPUJOB_GPUS - 1)))}"
  if [[ $SLURM_GPUS_PER_TASK ]]; then
    export "$_name=${_gpus[*]:SLURM_LOCALID*SLURM_GPUS_PER_TASK:SLURM_GPUS_PER_TASK}"
  elif [[ $SLURM_NTASKS_PER_GPU ]]; then
    export "$_name=${_gpus[SLURM_LOCALID / SLURM_NTASKS_PER_GPU]}"
  fi
}

label() {
  local _line
  while IFS= read -r _line || [[ $_line ]]; do printf '%s: %s\n' "$SLURM_PROCID" "$_line"; done
}

# filter PATTERN labels a task's output and copies it to a file, as far as srun was asked to.
filter() {
  trap '' TERM
  local _file=/dev/null
  if [[ $1 ]]; then _file=$(SBATCH_OPEN_MODE=append slurm-file "$1"); fi
  if [[ $GPUJOB_SRUN_LABEL ]]; then label | tee -a -- "$_file"; else tee -a -- "$_file"; fi
}

become_task() {
  # What a shell starts in the background ignores these two.
  trap - INT QUIT
  export SLURM_TASK_PID=$BASHPID GPUJOB_SRUN="$_folder;"
  if ((GPUJOB_GPUS > 0)) && [[ $SLURM_GPU_BIND != none ]]; then bind_gpus; fi
  if [[ -e $_folder/stdin ]]; then exec <"$_folder/stdin"; fi
  # srun also looks for its program in the working directory.
  if [[ $1 == */* ]] || type -P "$1" >/dev/null; then exec "$@"; fi
  if [[ -f $1 ]]; then exec "./$1" "${@:2}"; fi
  echo "srun: $1: command not found" >&2
  exit 127
}

start_task() {
  if [[ $GPUJOB_SRUN_LABEL$GPUJOB_SRUN_OUTPUT$GPUJOB_SRUN_ERROR ]]; then
    exec 8> >(filter "$GPUJOB_SRUN_OUTPUT")
    _filters+=($!)
    exec 9> >(filter "${GPUJOB_SRUN_ERROR:-$GPUJOB_SRUN_OUTPUT}" >&2 8>&-)
    _filters+=($!)
  else
    exec 8>&1 9>&2
  fi
  become_task "$@" <&0 >&8 2>&9 8>&- 9>&- &
  _running[$!]=$SLURM_PROCID
  exec 8>&- 9>&-
}

step_processes() {
  grep -lsF "GPUJOB_SRUN=$_folder;" /proc/[0-9]*/environ | cut -d/ -f3
}

# When the whole job is stopped, the tasks have had their own SIGTERM, and a second one could cut a checkpoint short.
# shellcheck disable=SC2046
stop_step() {
  if [[ -e $GPUJOB_SLURM/stopping ]]; then
    return
  elif [[ ! $_kill_time ]]; then
    _kill_time=$((SECONDS + _kill_wait_seconds))
    kill $(step_processes)
  elif ((SECONDS >= _kill_time)); then
    kill -KILL "${!_running[@]}" $(step_processes)
  fi
} 2>/dev/null

collect_ended_tasks() {
  local _pid _code
  for _pid in "${!_running[@]}"; do
    if kill -0 "$_pid" 2>/dev/null; then continue; fi
    wait "$_pid"
    _code=$?
    if ((_code > _highest)); then _highest=$_code; fi
    if [[ ! -e $GPUJOB_SLURM/stopping ]]; then
      : >"$_folder/ended"
      if ((_code > 0)); then
        echo "srun: $SLURMD_NODENAME: task ${_running[_pid]} exited with code $_code" >&2
        : >"$_folder/failed"
      fi
    fi
    unset '_running[_pid]'
  done
}

_running=() _filters=() _highest=0 _kill_time=''
trap : TERM
for ((_task = 0; _task < _count; _task++)); do
  export SLURM_LOCALID=$_task SLURM_PROCID=$((_first + _task))
  start_task "$@"
done
while ((${#_running[@]} > 0)); do
  { sleep 0.2; } 2>/dev/null
  for _signal in "$_folder"/signal.*; do
    if [[ -e $_signal ]] && rm "$_signal"; then kill -s "${_signal##*.}" "${!_running[@]}" 2>/dev/null; fi
  done
  if [[ -e $_folder/abort ]]; then stop_step; fi
  collect_ended_tasks
done
# As under Slurm, nothing that the tasks have started outlasts them.
while [[ $(step_processes) ]]; do
  sleep 0.3
  stop_step
done
for _pid in "${_filters[@]}"; do
  while kill -0 "$_pid" 2>/dev/null; do sleep 0.05; done
done
exit "$_highest"
