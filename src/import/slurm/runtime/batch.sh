#!/usr/bin/env bash
# Runs .slurm/script as Slurm would: once, on the first node. Any other nodes wait for what srun sends them.

readonly EXIT_REQUEUE=75 KILL_WAIT_SECONDS=30 JOIN_SECONDS=1800
own=$GPUJOB_SCRATCH/.slurm
node=${NODE_RANK:-0}
[[ $SLURM_NNODES -gt 1 ]] || node=0

fail() {
  echo "gpujob: $1" >&2
  exit 1
}

# What a shell starts in the background ignores these two signals. Job control would avoid that, but a process group of
# its own gets SIGHUP when Mesos stops the task.
become() {
  trap - INT QUIT
  exec "$@"
}

# Another index may replace these files, and NFS then fails whoever is reading them. So this task keeps copies.
install_commands() {
  mkdir -p "$own/bin" "$own/steps" || exit
  for _ in 1 2 3; do
    cp .slurm/script "$own/" && cp .slurm/bin/* "$own/bin/" && break
  done
  chmod +x "$own/script" "$own"/bin/* || exit
  echo $$ >"$own/pid"
  export PATH=$own/bin:$PATH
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
  local id=$((10000000 + 16#${GPUJOB_UID:0:8} % 50000000)) hosts
  if [[ $SLURM_ARRAY_TASK_COUNT ]]; then
    export SLURM_ARRAY_JOB_ID=$id
    export SLURM_ARRAY_TASK_ID=${GPUJOB_VALUE:-$((SLURM_ARRAY_TASK_MIN + GPUJOB_INDEX * SLURM_ARRAY_TASK_STEP))}
    id=$((id + GPUJOB_INDEX))
  fi
  export SLURM_JOB_ID=$id SLURM_JOBID=$id SLURM_JOB_USER=$USER SLURM_JOB_UID=$UID SLURM_CLUSTER_NAME=gpujob
  export SLURM_JOB_NODELIST=${GPUJOB_HOSTS:-$HOSTNAME} SLURM_NODELIST=${GPUJOB_HOSTS:-$HOSTNAME}
  IFS=, read -ra hosts <<<"$SLURM_JOB_NODELIST"
  export SLURMD_NODENAME=${hosts[node]} SLURM_SUBMIT_HOST=${hosts[0]} SLURM_NODEID=$node
  export SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0
  printf -v SLURM_JOB_START_TIME '%(%s)T' -1
  export SLURM_JOB_START_TIME
  if [[ $GPUJOB_DEADLINE ]]; then export SLURM_JOB_END_TIME=$GPUJOB_DEADLINE; fi
  if ((GPUJOB_ATTEMPT > 1)); then export SLURM_RESTART_COUNT=$((GPUJOB_ATTEMPT - 1)); fi
  if ((GPUJOB_GPUS > 0)); then
    export SLURM_JOB_GPUS=${CUDA_VISIBLE_DEVICES:-${ROCR_VISIBLE_DEVICES:-$(seq -s, 0 $((GPUJOB_GPUS - 1)))}}
  fi
}

# Output goes to Slurm's files, and to the task's own for gpujob logs. tee has to outlast a stop, to copy the last words.
copy_output_to_files() {
  local output error
  output=$("$own/bin/slurm-file" "$SBATCH_OUTPUT") || exit
  error=$("$own/bin/slurm-file" "${SBATCH_ERROR:-$SBATCH_OUTPUT}") || exit
  exec > >(trap '' TERM && exec tee -a -- "$output") 2> >(trap '' TERM && exec tee -a -- "$error" >&2)
}

script_processes() {
  grep -lsF "GPUJOB_SLURM=$own" /proc/[0-9]*/environ | cut -d/ -f3
}

# shellcheck disable=SC2046
stop_processes() {
  # Mesos is stopping them already, and allows the step's own grace period.
  [[ ! -e $own/stopping ]] || return 0
  : >"$own/stopping"
  kill $(script_processes) 2>/dev/null
  local until=$((SECONDS + KILL_WAIT_SECONDS))
  while [[ $(script_processes) ]] && ((SECONDS < until)); do sleep 0.2; done
  kill -KILL $(script_processes) 2>/dev/null
}

await_node() {
  until compgen -G "$2"; do
    [[ ! -e $own/stopping ]] || exit 1
    ((SECONDS != 60)) || { echo "gpujob: waiting for node $1 to appear in $spool" >&2 && sleep 1; }
    ((SECONDS < JOIN_SECONDS)) || fail "node $1 has not appeared in $spool; all agents must mount that folder"
    sleep 0.1
  done
}

# Each node makes an inbox with a new name, and reads it once it is accepted. So no earlier attempt's request is ever run.
accept_other_nodes() {
  if [[ -e $spool ]]; then mv "$spool" "$spool.$$" && rm -rf "$spool.$$"; fi
  mkdir -m 700 "$spool" || fail "srun cannot reach the other nodes, since $(id -un) cannot write in $PWD"
  cd "$spool" || exit
  local other inbox
  for ((other = 1; other < SLURM_NNODES; other++)); do
    inbox=$(await_node $other "$other.*") || exit
    ln -s "$spool/$inbox" "$own/inbox.$other"
    : >"$inbox/accepted"
  done
  for ((other = 1; other < SLURM_NNODES; other++)); do
    await_node $other "$other.*/ope[n]" >/dev/null
  done
  cd "$OLDPWD" || exit
}

# A pattern makes the shell open the folder, and only then does NFS look for changes in it.
is_present() {
  : "${1%/*}"/*
  [[ -e $1 ]]
}

run_request() {
  local folder=$1 words=() word tasks signal code
  while IFS= read -rd '' word; do words+=("$word"); done <"$folder/request"
  # The first two words are the working directory and the number of words for env.
  local variables=("${words[@]:2:words[1]}" "GPUJOB_SLURM=$own") arguments=("${words[@]:2+words[1]}")
  (cd -- "${words[0]}" && become env "${variables[@]}" "$own/bin/slurm-tasks" "${arguments[@]}") >"$folder/1" 2>"$folder/2" &
  tasks=$!
  trap '' TERM
  while kill -0 $tasks 2>/dev/null; do
    for signal in "$folder"/signal.*; do
      if rm "$signal" 2>/dev/null; then kill -s "${signal##*.}" $tasks; fi
    done
    sleep 0.2
  done
  wait $tasks
  code=$?
  # The script is about to be stopped too, and must not go on to its next command meanwhile.
  [[ ! -e $own/stopping ]] || return 0
  { echo $code >"$folder/code.new" && mv "$folder/code.new" "$folder/code"; } 2>/dev/null
}

serve_srun() {
  local inbox=$spool/$node.$RANDOM$RANDOM$$ request
  echo "gpujob: this node runs what srun sends it, and that output is in the log of the first node"
  until is_present "$inbox/accepted"; do
    [[ ! -e $own/stopping ]] || exit 1
    if is_present "$spool"; then mkdir "$inbox" 2>/dev/null; fi
    sleep 0.1
  done
  : >"$inbox/open"
  while is_present "$inbox/open" && [[ ! -e $own/stopping && ! -e $own/requeue ]]; do
    for request in "$inbox"/*/request; do
      if [[ -e $request ]] && mkdir "${request%/*}/taken" 2>/dev/null; then run_request "${request%/*}" & fi
    done
    sleep 0.2
  done
  stop_processes
  [[ ! -e $own/requeue ]] || exit $EXIT_REQUEUE
}

# SBATCH_SIGNAL is [B:]NAME@SECONDS. With B it is for the script's shell alone, and without for the tasks of srun.
send_warning() {
  local signal=${SBATCH_SIGNAL#B:} step
  if [[ $SBATCH_SIGNAL == B:* ]]; then
    kill -s "${signal%@*}" "$script"
  else
    for step in "$own"/steps/*/pid; do
      if [[ -e $step ]]; then kill -s "${signal%@*}" "$(<"$step")"; fi
    done
  fi
}

become_script() {
  local arguments=() number name interpreter
  for ((number = 1; number <= ${SBATCH_ARGUMENTS:-0}; number++)); do
    name=SBATCH_ARGUMENT_$number
    arguments+=("${!name}")
  done
  export GPUJOB_SLURM=$own
  read -ra interpreter < <(head -n 1 "$own/script" | cut -c 3-)
  # A login shell sets PATH anew, and the agent may still have Slurm's own srun.
  if [[ "${interpreter[*]} " =~ bash.*\ (-[a-z]*l[a-z]*|--login)\  ]]; then
    # shellcheck disable=SC2016
    become "${interpreter[@]}" -c 'PATH=$GPUJOB_SLURM/bin:$PATH; . "$0"' "$own/script" "${arguments[@]}"
  fi
  become "$own/script" "${arguments[@]}"
}

run_script() {
  local seconds timer='' code is_woken=''
  trap 'is_woken=1; : >"$own/stopping"' TERM
  trap 'is_woken=1' USR2
  become_script &
  script=$!
  if [[ $SBATCH_SIGNAL && $GPUJOB_DEADLINE ]]; then
    seconds=$((GPUJOB_DEADLINE - ${SBATCH_SIGNAL#*@} - $(date +%s)))
    (sleep $((seconds > 1 ? seconds : 1)) && send_warning) >/dev/null 2>&1 &
    timer=$!
    disown
  fi
  while [[ ! -e $own/requeue ]]; do
    is_woken=''
    wait "$script"
    code=$?
    [[ $is_woken ]] || break
  done
  [[ -z $timer ]] || kill "$timer" 2>/dev/null
  rm -f "$spool"/*/open
  if [[ -e $own/requeue ]]; then
    echo "gpujob: the script has requeued its job" >&2
    stop_processes 2>/dev/null
    code=$EXIT_REQUEUE
  elif ((code == EXIT_REQUEUE)); then
    echo "gpujob: the script exited with code $code, which is reported as 1 so that it does not run again" >&2
    code=1
  fi
  rm -rf "$spool" 2>/dev/null
  exit $code
}

# A stop sends SIGTERM to every process, and scontrol wakes this shell with SIGUSR2.
trap ': >"$own/stopping"' TERM
trap : USR2
install_commands
enter_working_directory
set_variables
spool=$PWD/.slurm-$SLURM_JOB_ID
if ((node > 0)); then
  serve_srun
else
  if ((SLURM_NNODES > 1)); then accept_other_nodes; fi
  copy_output_to_files
  run_script
fi
