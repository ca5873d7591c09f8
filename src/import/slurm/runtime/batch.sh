#!/usr/bin/env bash
# Runs .slurm/script as Slurm would: once, on the first node. Any other nodes wait for what srun sends them.
# Here and in .slurm/bin, variables begin with _, so that they replace none that a script has exported.

readonly _exit_requeue=75 _kill_wait_seconds=30 _join_seconds=1800 _stop_wait_seconds=10
_own=$GPUJOB_SCRATCH/.slurm
_node=0
if ((SLURM_NNODES > 1)); then _node=$NODE_RANK; fi

fail() {
  echo "gpujob: $1" >&2
  exit 1
}

# Another index may replace these files, and NFS then fails whoever is reading them. So this task keeps copies.
install_commands() {
  mkdir -p "$_own/bin" "$_own/steps" "$GPUJOB_SCRATCH/tmp" || exit
  for _ in 1 2 3; do
    cp .slurm/script "$_own/" && cp .slurm/bin/* "$_own/bin/" && break
  done
  chmod +x "$_own/script" "$_own"/bin/* || exit
  echo $$ >"$_own/pid"
  export PATH=$_own/bin:$PATH
  # A script that sets PATH anew finds the two commands through this.
  # shellcheck disable=SC2317,SC2329
  command_not_found_handle() {
    if [[ $1 == srun || $1 == scontrol ]]; then exec "$GPUJOB_SLURM/bin/$1" "${@:2}"; fi
    echo "$0: $1: command not found" >&2
    return 127
  }
  export -f command_not_found_handle
}

enter_working_directory() {
  export SLURM_SUBMIT_DIR=$PWD
  [[ $SBATCH_CHDIR ]] || return 0
  cd -- "$SBATCH_CHDIR" || fail "$(id -un) cannot enter the folder of --chdir on $HOSTNAME; mount it on every agent"
  if [[ $SBATCH_CHDIR == /* ]]; then SLURM_SUBMIT_DIR=$PWD; fi
}

set_variables() {
  # Scripts compute with the job's id, so it has to be a number.
  local _id=$((10000000 + 16#${GPUJOB_UID:0:8} % 50000000)) _hosts
  if [[ $SLURM_ARRAY_TASK_COUNT ]]; then
    export SLURM_ARRAY_JOB_ID=$_id
    export SLURM_ARRAY_TASK_ID=${GPUJOB_VALUE:-$((SLURM_ARRAY_TASK_MIN + GPUJOB_INDEX * SLURM_ARRAY_TASK_STEP))}
    _id=$((_id + GPUJOB_INDEX))
  fi
  export SLURM_JOB_ID=$_id SLURM_JOBID=$_id SLURM_JOB_USER=$USER SLURM_JOB_UID=$UID SLURM_CLUSTER_NAME=gpujob
  export SLURM_JOB_NODELIST=${GPUJOB_HOSTS:-$HOSTNAME} SLURM_NODELIST=${GPUJOB_HOSTS:-$HOSTNAME}
  IFS=, read -ra _hosts <<<"$SLURM_JOB_NODELIST"
  export SLURMD_NODENAME=${_hosts[_node]} SLURM_SUBMIT_HOST=${_hosts[0]} SLURM_NODEID=$_node
  export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0
  export SLURM_TMPDIR=$GPUJOB_SCRATCH/tmp SLURMTMPDIR=$GPUJOB_SCRATCH/tmp
  SLURM_JOB_START_TIME=$(date +%s)
  export SLURM_JOB_START_TIME
  if [[ $GPUJOB_DEADLINE ]]; then export SLURM_JOB_END_TIME=$GPUJOB_DEADLINE; fi
  if ((GPUJOB_ATTEMPT > 1)); then export SLURM_RESTART_COUNT=$((GPUJOB_ATTEMPT - 1)); fi
  if ((GPUJOB_GPUS > 0)); then
    export SLURM_JOB_GPUS=${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-$(seq -s, 0 $((GPUJOB_GPUS - 1)))}}
  fi
}

# It outlasts a stop, to copy the last words.
copy_to() {
  trap '' TERM
  exec tee -a -- "$1"
}

# Output goes to Slurm's files, and to the task's own for gpujob logs. Two streams keep their order only in one pipe.
copy_output_to_files() {
  local _output _error
  _output=$(slurm-file "$SBATCH_OUTPUT") || exit
  _error=$(slurm-file "${SBATCH_ERROR:-$SBATCH_OUTPUT}") || exit
  if [[ $_output == "$_error" ]]; then
    exec > >(copy_to "$_output") 2>&1
  else
    exec > >(copy_to "$_output") 2> >(copy_to "$_error" >&2)
  fi
}

script_processes() {
  grep -lsF "GPUJOB_SLURM=$_own" /proc/[0-9]*/environ | cut -d/ -f3
}

# Mesos may be stopping them already, and then allows the step's own grace period.
# shellcheck disable=SC2046
stop_processes() {
  local _kill_time=''
  if [[ ! -e $_own/stopping ]]; then
    : >"$_own/stopping"
    kill $(script_processes)
    _kill_time=$((SECONDS + _kill_wait_seconds))
  fi
  while [[ $(script_processes) ]]; do
    if [[ $_kill_time ]] && ((SECONDS >= _kill_time)); then kill -KILL $(script_processes); fi
    sleep 0.2
  done
} 2>/dev/null

# A pattern makes the shell open the folder, and only then does NFS look for changes in it.
is_present() {
  : "${1%/*}"/*
  [[ -e $1 ]]
}

# await_node NUMBER PATTERN prints what matches the pattern.
await_node() {
  until compgen -G "$2"; do
    [[ ! -e $_own/stopping ]] || exit 1
    ((SECONDS != 60)) || { echo "gpujob: waiting for node $1 to appear in $_spool" >&2 && sleep 1; }
    ((SECONDS < _join_seconds)) || fail "node $1 has not appeared in $_spool; all agents must mount that folder"
    sleep 0.1
  done
}

# Each node makes an inbox with a new name, and reads it once it is accepted. So no earlier attempt's request is ever run.
accept_other_nodes() {
  if [[ -e $_spool ]]; then mv "$_spool" "$_spool.$$" && rm -rf "$_spool.$$"; fi
  mkdir -m 700 "$_spool" || fail "srun cannot reach the other nodes, since $(id -un) cannot write in $PWD"
  cd "$_spool" || exit
  local _other _inbox
  for ((_other = 1; _other < SLURM_NNODES; _other++)); do
    _inbox=$(await_node $_other "$_other.*") || exit
    ln -s "$_spool/$_inbox" "$_own/inbox.$_other"
    : >"$_inbox/accepted"
  done
  for ((_other = 1; _other < SLURM_NNODES; _other++)); do
    await_node $_other "$_other.*/ope[n]" >/dev/null
  done
  cd "$OLDPWD" || exit
}

# If this node failed first, the controller would send the others a second SIGTERM in the middle of their checkpoints.
dismiss_other_nodes() {
  local _inbox _give_up_time=$((SECONDS + _kill_wait_seconds + 5))
  for _inbox in "$_spool"/*; do
    while ! is_present "$_inbox/closed" && ((SECONDS < _give_up_time)); do sleep 0.1; done
  done
  rm -rf "$_spool" 2>/dev/null
}

# What a shell starts in the background ignores these two signals. Job control would avoid that, but a process group of
# its own gets SIGHUP when Mesos stops the task.
become() {
  trap - INT QUIT
  exec "$@"
}

# A request is the working directory, the number of words for env, those words, and the arguments for slurm-tasks.
run_tasks() {
  local _words=() _word
  trap : TERM
  while IFS= read -rd '' _word; do _words+=("$_word"); done <"$1/request"
  local _variables=("${_words[@]:2:_words[1]}" "GPUJOB_SLURM=$_own") _arguments=("${_words[@]:2+_words[1]}")
  (cd -- "${_words[0]}" && become env "${_variables[@]}" "$_own/bin/slurm-tasks" "$1" "${_arguments[@]}")
  echo $? >"$1/code.new"
}

run_request() {
  trap : TERM
  { trap : TERM && run_tasks "$1" 2>&1 >&3 3>&- | copy_to "$1/2" >/dev/null; } 3>&1 | copy_to "$1/1" >/dev/null
  # Without a code, the script does not go on to its next command before it is stopped too.
  if [[ -e $_own/stopping ]]; then : >"$1/stopped"; else mv "$1/code.new" "$1/code"; fi
}

# When Mesos has stopped the first node, this node waits for its own SIGTERM from Mesos before it sends one to its tasks.
# Otherwise the tasks could get two, and the second could cut a checkpoint short.
await_own_stop() {
  local _give_up_time=$((SECONDS + _stop_wait_seconds))
  while [[ ! -e $_own/stopping ]] && ((SECONDS < _give_up_time)); do sleep 0.1; done
}

serve_srun() {
  local _inbox=$_spool/$_node.$RANDOM$RANDOM$$ _request _code=0
  echo "gpujob: this node runs what srun sends it, and that output is in the log of the first node" >&2
  until is_present "$_inbox/accepted"; do
    [[ ! -e $_own/stopping ]] || exit 1
    if is_present "$_spool"; then mkdir "$_inbox" 2>/dev/null; fi
    sleep 0.1
  done
  : >"$_inbox/open"
  while is_present "$_inbox/open" && [[ ! -e $_own/stopping ]]; do
    # The first node does the requeueing, so that all nodes are stopped in the same way.
    if [[ -e $_own/requeue ]]; then : >"$_inbox/requeue"; fi
    for _request in "$_inbox"/*/request; do
      if [[ -e $_request ]] && mkdir "${_request%/*}/taken" 2>/dev/null; then run_request "${_request%/*}" & fi
    done
    sleep 0.2
  done
  if is_present "$_inbox/first-node-stopped"; then await_own_stop; fi
  # A node that leaves before it is dismissed has to fail the attempt, or srun would wait for it.
  if [[ -e $_own/stopping ]]; then _code=143; fi
  stop_processes
  wait
  : 2>/dev/null >"$_inbox/closed"
  exit $_code
}

# SBATCH_SIGNAL is [B:]NAME@SECONDS. With B it is for the script's shell alone, and without for the tasks of srun.
send_warning() {
  local _signal=${SBATCH_SIGNAL#B:} _folder
  if [[ $SBATCH_SIGNAL == B:* ]]; then
    kill -s "${_signal%@*}" "$1"
  else
    for _folder in "$_own"/steps/*/ "$_own"/inbox.*/*/; do : >"$_folder/signal.${_signal%@*}"; done
  fi
} 2>/dev/null

become_script() {
  local _arguments=() _number _name _interpreter
  for ((_number = 1; _number <= ${SBATCH_ARGUMENTS:-0}; _number++)); do
    _name=SBATCH_ARGUMENT_$_number
    _arguments+=("${!_name}")
  done
  export GPUJOB_SLURM=$_own
  read -ra _interpreter < <(head -n 1 "$_own/script" | cut -c 3-)
  # A login shell sets PATH anew, and the agent may still have Slurm's own srun.
  if [[ "${_interpreter[*]} " =~ bash.*\ (-[a-z]*l[a-z]*|--login)\  ]]; then
    # shellcheck disable=SC2016
    become "${_interpreter[@]}" -c 'PATH=$GPUJOB_SLURM/bin:$PATH; . "$0"' "$_own/script" "${_arguments[@]}"
  fi
  become "$_own/script" "${_arguments[@]}"
}

is_requeued() {
  local _inbox
  for _inbox in "$_own" "$_own"/inbox.*; do
    if is_present "$_inbox/requeue"; then return 0; fi
  done
  return 1
}

run_script() {
  local _script _warning_time='' _code _inbox
  if [[ $SBATCH_SIGNAL && $GPUJOB_DEADLINE ]]; then
    _warning_time=$((SECONDS + GPUJOB_DEADLINE - ${SBATCH_SIGNAL#*@} - $(date +%s)))
  fi
  become_script &
  _script=$!
  while kill -0 $_script 2>/dev/null && ! is_requeued; do
    sleep 0.25
    if [[ $_warning_time ]] && ((SECONDS >= _warning_time)); then
      _warning_time=''
      send_warning $_script
    fi
  done 2>/dev/null
  if is_requeued; then
    echo "gpujob: the script has requeued its job" >&2
    _code=$_exit_requeue
  else
    wait $_script
    _code=$?
    if ((_code == _exit_requeue)); then
      echo "gpujob: the script exited with code $_code, which is reported as 1 so that it does not run again" >&2
      _code=1
    elif ((_code == 0)) && [[ -e $_own/refused ]]; then
      echo "gpujob: the job fails, since it left work undone. $(<"$_own/refused")" >&2
      _code=1
    fi
  fi
  if [[ -e $_own/stopping ]]; then
    for _inbox in "$_own"/inbox.*/; do : 2>/dev/null >"$_inbox/first-node-stopped"; done
  fi
  rm -f "$_spool"/*/open
  if ((_code == _exit_requeue)) || [[ -e $_own/stopping ]]; then stop_processes; fi
  if ((SLURM_NNODES > 1)); then dismiss_other_nodes; fi
  exit $_code
}

# A stop sends SIGTERM to every process.
trap ': >"$_own/stopping"' TERM
install_commands
enter_working_directory
set_variables
_spool=$PWD/.slurm-$SLURM_JOB_ID
if ((_node > 0)); then serve_srun; fi
if ((SLURM_NNODES > 1)); then accept_other_nodes; fi
copy_output_to_files
run_script
