#!/usr/bin/env bash
# Runs a command's tasks on the job's nodes, and exits with their highest code. It has a folder for each node, through
# which it talks to slurm-tasks there. Those of other nodes are in the shared working directory.

_own=$GPUJOB_SLURM
IFS=, read -ra _hosts <<<"$SLURM_JOB_NODELIST"
_nodes='' _tasks='' _per_node='' _wanted='' _excluded='' _skipped=0
_kills_on_failure=${SLURM_KILL_BAD_EXIT#0} _wait_seconds=${SLURM_WAIT:-0} _limit_seconds=0
_wants_gpus='' _overlaps=${SLURM_OVERLAP#0} _mpi=$SLURM_MPI_TYPE
export GPUJOB_SRUN_OUTPUT='' GPUJOB_SRUN_ERROR='' GPUJOB_SRUN_LABEL=''

# Flags take no value, or only one that is attached.
readonly _short_flags=EHIKOQVXZhklsuv
readonly _flags=(bcast compress contiguous disable-status exact exclusive immediate kill-on-bad-exit label multi-prog nice
  no-kill overcommit overlap oversubscribe preserve-env propagate pty quiet quit-on-interrupt resv-ports send-libs
  spread-job unbuffered use-min-nodes verbose wait-for-children whole x11)
readonly _options=(account chdir constraint container cpu-bind cpu_bind cpus-per-gpu cpus-per-task distribution error
  exclude export gpu-bind gpus gpus-per-node gpus-per-task gres hint input job-name jobid mem mem-bind mem-per-cpu
  mem-per-gpu mpi nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node open-mode output partition qos
  relative tasks-per-node threads-per-core time wait)

fail() {
  echo "srun: $1" >&2
  exit 1
}

# A script may ignore the code of srun, as `wait` does. So this fails the whole job too.
refuse() {
  echo "srun: $1" >"$_own/refused"
  fail "$1"
}

seconds_of() {
  [[ $1 =~ ^(([0-9]+)-)?([0-9]+)(:([0-9]+))?(:([0-9]+))?$ ]] || fail "--time must be minutes, or a time such as 4:00:00"
  local _days=${BASH_REMATCH[2]} _one=10#${BASH_REMATCH[3]} _two=10#0${BASH_REMATCH[5]} _three=${BASH_REMATCH[7]}
  if [[ $_days$_three ]]; then
    echo $((((10#0$_days * 24 + _one) * 60 + _two) * 60 + 10#0$_three))
  else
    echo $((_one * 60 + _two))
  fi
}

# Options that are not named here would divide or bind what the job holds, and have no effect.
set_option() {
  local _assignments _assignment
  case $1 in
  N | nodes) _nodes=${2%-*} ;;
  n | ntasks) _tasks=$2 ;;
  ntasks-per-node | tasks-per-node) _per_node=$2 ;;
  w | nodelist) _wanted=$2 ;;
  x | exclude) _excluded=$2 ;;
  r | relative) _skipped=$2 ;;
  c | cpus-per-task) export SLURM_CPUS_PER_TASK=$2 ;;
  gpus-per-task) export SLURM_GPUS_PER_TASK=${2##*:} ;;
  ntasks-per-gpu) export SLURM_NTASKS_PER_GPU=$2 ;;
  G | gpus | gpus-per-node) if [[ $2 != 0 ]]; then _wants_gpus=1; fi ;;
  gres) if [[ $2 == *gpu* && $2 != *:0 ]]; then _wants_gpus=1; fi ;;
  overlap) _overlaps=1 ;;
  mpi) _mpi=$2 ;;
  gpu-bind) export SLURM_GPU_BIND=${2#verbose,} ;;
  D | chdir) cd -- "$2" || exit ;;
  o | output) GPUJOB_SRUN_OUTPUT=$2 ;;
  e | error) GPUJOB_SRUN_ERROR=$2 ;;
  open-mode) export SBATCH_OPEN_MODE=$2 ;;
  i | input) if [[ $2 == none ]]; then exec </dev/null; elif [[ $2 != all ]]; then exec <"$2" || exit; fi ;;
  l | label) GPUJOB_SRUN_LABEL=1 ;;
  K | kill-on-bad-exit) if [[ $2 == 0 ]]; then _kills_on_failure=''; else _kills_on_failure=1; fi ;;
  W | wait) _wait_seconds=$2 ;;
  t | time) _limit_seconds=$(seconds_of "$2") || exit ;;
  export)
    IFS=, read -ra _assignments <<<"$2"
    for _assignment in "${_assignments[@]}"; do
      if [[ $_assignment == *=* ]]; then export "${_assignment?}"; fi
    done
    ;;
  multi-prog | container*) fail "--$1 is not supported under gpujob" ;;
  esac
}

# Any start of a name will do if only one option has it.
whole_name() {
  local _name _matches=()
  for _name in "${_flags[@]}" "${_options[@]}"; do
    if [[ $_name == "$1" ]]; then _matches=("$1") && break; fi
    if [[ $_name == "$1"* ]]; then _matches+=("$_name"); fi
  done
  if ((${#_matches[@]} == 1)); then echo "${_matches[0]}"; fi
}

while [[ $1 == -* ]]; do
  _word=$1
  shift
  if [[ $_word == -- ]]; then
    break
  elif [[ $_word == --* ]]; then
    _written=${_word%%=*}
    _name=$(whole_name "${_written#--}")
    if [[ $_word == *=* ]]; then
      [[ $_name ]] || echo "srun: $_written has no effect under gpujob" >&2
      set_option "${_name:-${_written#--}}" "${_word#*=}"
    elif [[ ! $_name ]]; then
      fail "$_word is not known under gpujob; remove it, or write it out"
    elif [[ " ${_flags[*]} " == *" $_name "* ]]; then
      set_option "$_name" ''
    else
      set_option "$_name" "$1"
      shift
    fi
  elif [[ $_word == -[IKk]* || $_short_flags != *"${_word:1:1}"* && ${#_word} -gt 2 ]]; then
    set_option "${_word:1:1}" "${_word:2}"
  elif [[ $_short_flags != *"${_word:1:1}"* ]]; then
    set_option "${_word:1:1}" "$1"
    shift
  else
    set_option "${_word:1:1}" ''
    if ((${#_word} > 2)); then set -- "-${_word:2}" "$@"; fi
  fi
done
(($# > 0)) || fail "no command was given"
for _number in "$_nodes" "$_tasks" "$_per_node" "$SLURM_GPUS_PER_TASK" "$SLURM_NTASKS_PER_GPU" "${_skipped#0}" "${_wait_seconds#0}"; do
  [[ $_number =~ ^([1-9][0-9]{0,6})?$ ]] || fail "$_number has to be a whole number from 1"
done

# Sets _chosen to the positions of the nodes to use, and _tasks to the number of tasks on all of them.
choose_nodes() {
  local _names _name _position _others=()
  IFS=, read -ra _names <<<"$_wanted"
  _chosen=()
  for _name in "${_names[@]}"; do
    for _position in "${!_hosts[@]}" none; do
      [[ $_position != none ]] || fail "$_name is not one of this job's nodes, which are $SLURM_JOB_NODELIST"
      if [[ " ${_chosen[*]} " == *" $_position "* ]]; then continue; fi
      if [[ ${_hosts[_position]} == "$_name" || ${_hosts[_position]} == "$_name".* ]]; then break; fi
    done
    _chosen+=("$_position")
  done
  for ((_position = _skipped; _position < ${#_hosts[@]}; _position++)); do
    if [[ " ${_chosen[*]} " != *" $_position "* && ,$_excluded, != *",${_hosts[_position]},"* ]]; then
      _others+=("$_position")
    fi
  done
  if [[ ! $_nodes$_per_node$_wanted ]]; then _tasks=${_tasks:-$SLURM_NTASKS}; fi
  if [[ $_wanted ]]; then _nodes=${_nodes:-${#_chosen[@]}}; else _nodes=${_nodes:-${#_others[@]}}; fi
  _per_node=${_per_node:-$SLURM_NTASKS_PER_NODE}
  if [[ $_per_node ]]; then _tasks=${_tasks:-$((_per_node * _nodes))}; fi
  _tasks=${_tasks:-${SLURM_NTASKS:-$_nodes}}
  if ((_nodes > _tasks)); then _nodes=$_tasks; fi
  _chosen+=("${_others[@]}")
  ((_nodes > 0 && _nodes <= ${#_chosen[@]})) || fail "$_nodes nodes are wanted, and there are ${#_chosen[@]} to choose from"
  _chosen=("${_chosen[@]:0:_nodes}")
}

begin_step() {
  local _position _list=''
  if ((${#_hosts[@]} > 1)) && [[ ! -L $_own/inbox.1 ]]; then fail "only the first node can start tasks"; fi
  _step=0
  until mkdir "$_own/steps/$_step" 2>/dev/null; do
    [[ -d $_own/steps/$_step ]] || fail "$_own cannot be written to"
    _step=$((_step + 1))
  done
  for _position in "${_chosen[@]}"; do _list+=${_list:+,}${_hosts[_position]}; done
  export SLURM_STEP_ID=$_step SLURM_STEPID=$_step SLURM_STEP_NODELIST=$_list SLURM_LAUNCH_NODE_IPADDR=${_hosts[0]}
  export SLURM_NTASKS=$_tasks SLURM_NPROCS=$_tasks SLURM_STEP_NUM_TASKS=$_tasks
  export SLURM_NNODES=$_nodes SLURM_STEP_NUM_NODES=$_nodes
  # Every task gets all of the input.
  if ((_tasks > 1 || _chosen[0] > 0)); then cat >"$_own/steps/$_step/stdin"; fi
}

refuse_mpi() {
  local _word _file _signs
  [[ $_tasks != 1 && $_mpi != none ]] || return 0
  # These programs only handle the files that they are given, as when a solver is copied to each node.
  case ${1##*/} in cp | mv | ln | rsync | install | tar | chmod | ls | cat | ldd | file | stat | *sum | echo) return 0 ;; esac
  for _word; do
    _file=$(type -P -- "$_word") || _file=$_word
    [[ -f $_file && (-x $_file || $_file == *.py) ]] || continue
    _signs='^(import|from) mpi4py'
    if [[ $(head -c 4 -- "$_file" | tr -d '\0') == ?ELF ]]; then _signs='MPI_Init|mpi_init_|libmpi(ch)?\.so'; fi
    if LC_ALL=C grep -qaE "$_signs" -- "$_file"; then
      refuse "$_word uses MPI, which gpujob does not set up, so each task would be rank 0 of 1. Use mpirun on one node, or --mpi=none if that is what you want"
    fi
  done
}

# Each step records its nodes before it looks at the others' records, so two can never both go on.
refuse_shared_gpus() {
  local _position _record
  [[ $GPUJOB_GPUS != 0 && $_wants_gpus$SLURM_GPUS_PER_TASK$SLURM_NTASKS_PER_GPU && ! $_overlaps ]] || return 0
  for _position in "${_chosen[@]}"; do
    echo $$ >"$_own/steps/$_step/gpus.$_position"
    for _record in "$_own"/steps/*/"gpus.$_position"; do
      if [[ $_record != "$_own/steps/$_step/"* ]] && kill -0 "$(<"$_record")" 2>/dev/null; then
        refuse "another srun has the GPUs of ${_hosts[_position]}, and gpujob would give this one the same. Use one srun with -n, or an array, or --overlap to share them"
      fi
    done
  done
}

# Calls a function with each node's place in the step, its first task and its number of tasks.
for_each_node() {
  local _place _first=0 _count
  for _place in "${!_chosen[@]}"; do
    _count=$((_tasks / _nodes + (_place < _tasks % _nodes)))
    "$1" "$_place" "$_first" "$_count" "${@:2}"
    _first=$((_first + _count))
  done
}

# Tasks may share a file, so none of them can be the one to empty it.
# shellcheck disable=SC2317,SC2329
prepare_files() {
  local _task _pattern
  for ((_task = $2; _task < $2 + $3; _task++)); do
    for _pattern in ${GPUJOB_SRUN_OUTPUT:+"$GPUJOB_SRUN_OUTPUT"} ${GPUJOB_SRUN_ERROR:+"$GPUJOB_SRUN_ERROR"}; do
      SLURM_PROCID=$_task SLURM_NODEID=$1 SLURMD_NODENAME=${_hosts[_chosen[$1]]} "$_own/bin/slurm-file" "$_pattern" || exit
    done
  done >/dev/null
}

# Only what the script has changed is sent, so that other nodes keep their own GPUs and no Secret is written down.
collect_changed_variables() {
  local _entry _name _removed=() _changed=()
  local -A _before=()
  while IFS= read -rd '' _entry; do _before[${_entry%%=*}]=${_entry#*=}; done <"/proc/$(<"$_own/pid")/environ"
  while IFS= read -rd '' _entry; do
    _name=${_entry%%=*}
    if [[ ${_before[$_name]+set} != set || ${_before[$_name]} != "${_entry#*=}" ]]; then _changed+=("$_entry"); fi
    unset '_before[$_name]'
  done < <(env -0)
  for _name in "${!_before[@]}"; do _removed+=(-u "$_name"); done
  _variables=("${_removed[@]}" "${_changed[@]}")
}

# shellcheck disable=SC2317,SC2329
start_on_node() {
  local _folder=$_own/inbox.${_chosen[$1]}/$_step
  if ((_chosen[$1] == 0)); then
    _folder=$_own/steps/$_step
    # What a shell starts in the background ignores these two signals.
    (trap - INT QUIT && exec "$_own/bin/slurm-tasks" "$_folder" "$@") <&0 &
    _here=$!
  else
    mkdir "$_folder" && cp "$_own/steps/$_step/stdin" "$_folder/" || exit
    printf '%s\0' "$PWD" ${#_variables[@]} "${_variables[@]}" "$@" >"$_folder/request.new" || exit
    mv "$_folder/request.new" "$_folder/request"
  fi
  _folders[${_chosen[$1]}]=$_folder
}

tell_nodes() {
  local _folder
  for _folder in "${_folders[@]}"; do : >"$_folder/$1"; done
} 2>/dev/null

abort() {
  [[ $_is_aborted ]] || echo "srun: stopping all tasks, since $1" >&2
  _is_aborted=1
  tell_nodes abort
}

# The file is opened anew each time, since only then does NFS look for more.
copy_new_output() {
  local _size _sent=${_copied[$1]:-0}
  _size=$(wc -c 2>/dev/null <"$1") || return 0
  if ((_size > _sent)); then tail -c +$((_sent + 1)) "$1" | head -c $((_size - _sent)); fi
  _copied[$1]=$_size
}

look_at_node() {
  local _folder=${_folders[$1]} _files _code=''
  _files=$(printf '%s ' "$_folder"/*)
  if [[ $_kills_on_failure && $_files == *"/failed "* ]]; then abort "one has failed"; fi
  if [[ $_files == *"/ended "* ]]; then _first_end=${_first_end:-$SECONDS}; fi
  if (($1 == 0)); then
    if kill -0 "$_here" 2>/dev/null; then return; fi
    wait "$_here"
    _code=$?
  else
    if [[ $_files == *"/code "* ]]; then _code=$(<"$_folder/code"); fi
    if [[ ! -d $_folder || $_files == *"/stopped "* && -e $_own/stopping ]]; then _code=143; fi
    copy_new_output "$_folder/1"
    copy_new_output "$_folder/2" >&2
    [[ $_code ]] || return
    rm -rf "$_folder"
  fi
  unset '_folders[$1]'
  if [[ $_kills_on_failure ]] && ((_code > 0 && ${#_folders[@]} > 0)); then abort "one has failed"; fi
  if ((_code > _highest)); then _highest=$_code; fi
}

choose_nodes
refuse_mpi "$@"
begin_step
refuse_shared_gpus
for_each_node prepare_files
if ((${#_hosts[@]} > 1)); then collect_changed_variables; fi
_folders=() _highest=0 _first_end='' _is_aborted='' _terminated=''
declare -A _copied=()
for _signal in HUP INT QUIT USR1 USR2 ALRM URG XCPU; do
  # shellcheck disable=SC2064
  trap "tell_nodes signal.$_signal" $_signal
done
trap '_terminated=$SECONDS' TERM
for_each_node start_on_node "$@"
while ((${#_folders[@]} > 0)); do
  { sleep 0.2; } 2>/dev/null
  # The same signal may be for the whole job, which the first node takes a moment to note.
  if [[ $_terminated && ! -e $_own/stopping ]] && ((SECONDS > _terminated + 1)); then abort "srun got SIGTERM"; fi
  if ((_limit_seconds > 0 && SECONDS >= _limit_seconds)); then abort "its --time is over"; fi
  if [[ $_first_end ]] && ((_wait_seconds > 0 && SECONDS > _first_end + _wait_seconds)); then
    abort "its --wait after the first task's end is over"
  fi
  for _position in "${!_folders[@]}"; do look_at_node "$_position"; done
done
rm -f "$_own/steps/$_step"/{stdin,gpus.*}
if [[ $_is_aborted ]] && ((_highest == 0)); then _highest=143; fi
exit "$_highest"
