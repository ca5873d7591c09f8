#!/usr/bin/env bash
# Runs a command's tasks on the job's nodes, and exits with their highest code. Requests to other nodes, and their
# output, pass through the shared working directory.

own=$GPUJOB_SLURM
IFS=, read -ra hosts <<<"$SLURM_JOB_NODELIST"
nodes='' tasks='' per_node='' wanted='' excluded='' skipped=0
export GPUJOB_SRUN_OUTPUT='' GPUJOB_SRUN_ERROR='' GPUJOB_SRUN_LABEL='' GPUJOB_SRUN_KILL=${SLURM_KILL_BAD_EXIT#0}

# These take no value, or only one that is attached.
readonly SHORT_FLAGS=EHIKOQVXZhklsuv
readonly LONG_FLAGS=' bcast compress contiguous disable-status exact exclusive immediate kill-on-bad-exit label nice
  no-kill overcommit overlap oversubscribe preserve-env propagate pty quiet quit-on-interrupt resv-ports send-libs
  spread-job unbuffered use-min-nodes verbose wait-for-children whole x11 '

fail() {
  echo "srun: $1" >&2
  exit 1
}

# Options that are not named here would divide or bind what the job holds, and have no effect.
set_option() {
  local assignments assignment
  case $1 in
  N | nodes) nodes=${2%-*} ;;
  n | ntasks) tasks=$2 ;;
  ntasks-per-node | tasks-per-node) per_node=$2 ;;
  w | nodelist) wanted=$2 ;;
  x | exclude) excluded=$2 ;;
  r | relative) skipped=$2 ;;
  c | cpus-per-task) export SLURM_CPUS_PER_TASK=$2 ;;
  gpus-per-task) export SLURM_GPUS_PER_TASK=${2##*:} ;;
  D | chdir) cd -- "$2" || exit ;;
  o | output) GPUJOB_SRUN_OUTPUT=$2 ;;
  e | error) GPUJOB_SRUN_ERROR=$2 ;;
  i | input) if [[ $2 != all && $2 != none ]]; then exec <"$2"; fi ;;
  l | label) GPUJOB_SRUN_LABEL=1 ;;
  K | kill-on-bad-exit) GPUJOB_SRUN_KILL=${2:-1} && GPUJOB_SRUN_KILL=${GPUJOB_SRUN_KILL#0} ;;
  export)
    IFS=, read -ra assignments <<<"$2"
    for assignment in "${assignments[@]}"; do
      if [[ $assignment == *=* ]]; then export "${assignment?}"; fi
    done
    ;;
  multi-prog | container*) fail "--$1 is not supported under gpujob" ;;
  esac
}

while [[ $1 == -* ]]; do
  word=$1
  shift
  if [[ $word == -- ]]; then
    break
  elif [[ $word == --*=* ]]; then
    word=${word#--}
    set_option "${word%%=*}" "${word#*=}"
  elif [[ $word == --* && $LONG_FLAGS == *[[:space:]]"${word#--}"[[:space:]]* ]]; then
    set_option "${word#--}" ''
  elif [[ $word == --* ]]; then
    set_option "${word#--}" "$1"
    shift
  elif [[ $word == -[IKk]* || $SHORT_FLAGS != *"${word:1:1}"* && ${#word} -gt 2 ]]; then
    set_option "${word:1:1}" "${word:2}"
  elif [[ $SHORT_FLAGS != *"${word:1:1}"* ]]; then
    set_option "${word:1:1}" "$1"
    shift
  else
    set_option "${word:1:1}" ''
    if ((${#word} > 2)); then set -- "-${word:2}" "$@"; fi
  fi
done
(($# > 0)) || fail "no command was given"
for number in "$nodes" "$tasks" "$per_node"; do
  [[ $number =~ ^([1-9][0-9]{0,5})?$ ]] || fail "nodes and tasks must be whole numbers from 1, not $number"
done
[[ $skipped =~ ^(0|[1-9][0-9]{0,2})$ ]] || fail "--relative must be a node's number, not $skipped"

# Sets `chosen` to the positions of the nodes to use, and `tasks` to the number of tasks on all of them.
choose_nodes() {
  local names name position others=()
  IFS=, read -ra names <<<"$wanted"
  chosen=()
  for name in "${names[@]}"; do
    for position in "${!hosts[@]}" none; do
      [[ $position != none ]] || fail "$name is not one of this job's nodes, which are $SLURM_JOB_NODELIST"
      if [[ " ${chosen[*]} " == *" $position "* ]]; then continue; fi
      if [[ ${hosts[position]} == "$name" || ${hosts[position]} == "$name".* ]]; then break; fi
    done
    chosen+=("$position")
  done
  for ((position = skipped; position < ${#hosts[@]}; position++)); do
    if [[ " ${chosen[*]} " != *" $position "* && ,$excluded, != *",${hosts[position]},"* ]]; then others+=("$position"); fi
  done
  if [[ ! $nodes$per_node$wanted ]]; then tasks=${tasks:-$SLURM_NTASKS}; fi
  if [[ $wanted ]]; then nodes=${nodes:-${#chosen[@]}}; else nodes=${nodes:-${#others[@]}}; fi
  per_node=${per_node:-$SLURM_NTASKS_PER_NODE}
  if [[ $per_node ]]; then tasks=${tasks:-$((per_node * nodes))}; else tasks=${tasks:-${SLURM_NTASKS:-$nodes}}; fi
  if ((nodes > tasks)); then nodes=$tasks; fi
  chosen+=("${others[@]}")
  ((nodes > 0 && nodes <= ${#chosen[@]})) || fail "$nodes nodes are wanted, and the job has ${#chosen[@]} to choose from"
  chosen=("${chosen[@]:0:nodes}")
}

# Only what the script has changed is sent, so that other nodes keep their own GPUs and no Secret is written down.
collect_changed_variables() {
  local entry name removed=() changed=()
  local -A before=()
  while IFS= read -rd '' entry; do before[${entry%%=*}]=${entry#*=}; done <"/proc/$(<"$own/pid")/environ"
  while IFS= read -rd '' entry; do
    name=${entry%%=*}
    if [[ ${before[$name]+set} != set || ${before[$name]} != "${entry#*=}" ]]; then changed+=("$entry"); fi
    unset 'before[$name]'
  done < <(env -0)
  for name in "${!before[@]}"; do removed+=(-u "$name"); done
  variables=("${removed[@]}" "${changed[@]}")
}

# When the whole job is stopped, the tasks have had their own SIGTERM, and a second one could cut a checkpoint short.
pass_on() {
  local folder
  is_woken=1
  if [[ $1 == TERM ]] && sleep 0.3 && [[ -e $own/stopping ]]; then return; fi
  if [[ $here ]]; then kill -s "$1" "$here" 2>/dev/null; fi
  for folder in "${elsewhere[@]}"; do : 2>/dev/null >"$folder/signal.$1"; done
}

# The file is opened anew each time, since only then does NFS look for more.
copy_new_output() {
  local size copied_before=${copied[$1]:-0}
  size=$(wc -c 2>/dev/null <"$1") || return 0
  if ((size > copied_before)); then tail -c +$((copied_before + 1)) "$1" | head -c $((size - copied_before)); fi
  copied[$1]=$size
}

note_code() {
  local is_first_failure=$(($1 > 0 && highest == 0))
  if (($1 > highest)); then highest=$1; fi
  if ((is_first_failure)) && [[ $GPUJOB_SRUN_KILL ]]; then pass_on TERM; fi
}

wait_here() {
  local code
  until is_woken='' && { wait "$here"; code=$?; } && [[ ! $is_woken ]]; do :; done
  here=''
  note_code "$code"
}

wait_elsewhere() {
  local position folder code
  while ((${#elsewhere[@]} > 0)) && [[ $here || ! -e $own/stopping ]]; do
    sleep 0.2
    if [[ $here ]] && ! kill -0 "$here" 2>/dev/null; then wait_here; fi
    for position in "${!elsewhere[@]}"; do
      folder=${elsewhere[position]} code=''
      if [[ " $(echo "$folder"/*) " == *"/code "* ]]; then code=$(<"$folder/code"); fi
      if [[ ! -d $folder ]]; then code=1; fi
      copy_new_output "$folder/1"
      copy_new_output "$folder/2" >&2
      if [[ $code ]]; then
        unset 'elsewhere[position]'
        rm -rf "$folder"
        note_code "$code"
      fi
    done
  done
}

choose_nodes
if ((${#hosts[@]} > 1)) && [[ ! -L $own/inbox.1 ]]; then fail "only the first node can start tasks"; fi
step=0
until mkdir "$own/steps/$step" 2>/dev/null; do
  [[ -d $own/steps/$step ]] || fail "$own cannot be written to"
  step=$((step + 1))
done
step_hosts=''
for position in "${chosen[@]}"; do step_hosts+=${step_hosts:+,}${hosts[position]}; done
export SLURM_STEP_ID=$step SLURM_STEPID=$step SLURM_STEP_NODELIST=$step_hosts SLURM_LAUNCH_NODE_IPADDR=${hosts[0]}
export SLURM_NTASKS=$tasks SLURM_NPROCS=$tasks SLURM_STEP_NUM_TASKS=$tasks SLURM_NNODES=$nodes SLURM_STEP_NUM_NODES=$nodes
if ((${#hosts[@]} > 1)); then collect_changed_variables; fi

here='' elsewhere=() highest=0 first=0
declare -A copied=()
for signal in HUP INT QUIT TERM USR1 USR2 ALRM URG XCPU; do
  # shellcheck disable=SC2064
  trap "pass_on $signal" $signal
done
trap 'rm -f "$own/steps/$step/pid"' EXIT
echo $$ >"$own/steps/$step/pid"
for place in "${!chosen[@]}"; do
  count=$((tasks / nodes + (place < tasks % nodes)))
  if ((chosen[place] == 0)); then
    # What a shell starts in the background ignores these two signals.
    (trap - INT QUIT && exec "$own/bin/slurm-tasks" "$place" "$first" "$count" "$@") <&0 &
    here=$!
  else
    folder=$own/inbox.${chosen[place]}/$step
    mkdir "$folder" || exit
    printf '%s\0' "$PWD" ${#variables[@]} "${variables[@]}" "$place" "$first" "$count" "$@" >"$folder/request.new" || exit
    mv "$folder/request.new" "$folder/request"
    elsewhere+=("$folder")
  fi
  first=$((first + count))
done
wait_elsewhere
if [[ $here ]]; then wait_here; fi
exit "$highest"
