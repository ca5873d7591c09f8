# shellcheck shell=sh disable=SC3013,SC3045
# Runs one step: sh -c THIS_FILE gpujob WORKSPACE SCRIPT INSTRUCTION... run PROGRAM ARGUMENT...
#
# WORKSPACE is the step's working directory and SCRIPT the name of its script file there. Either may be empty. The job's
# text arrives only in arguments and variables, and is never run by this shell.
#
# dash, bash and BusyBox all have `test -ef` and `ulimit -n`. Variables that are set before the program starts begin
# with gpujob_, so that they replace none of the image's.
#
# This file counts against the size limit of a launch. So the controller leaves out comments, indentation, and the
# branch of each instruction that the step does not use.

gpujob_own=$MESOS_SANDBOX/.gpujob.task
# Files are written under this name and then renamed, since other indexes or ranks may be reading in the same folder.
gpujob_new=./.gpujob-$MESOS_EXECUTOR_ID
gpujob_stop=

# Follows the instructions in turn, and becomes the program.
gpujob_run() {
  set -e
  cd "$MESOS_SANDBOX"
  export GPUJOB_MARK="$MESOS_EXECUTOR_ID;" GPUJOB_SCRATCH="$gpujob_own/scratch" GPUJOB_WORKSPACE="$PWD"
  while :; do
    case $1 in
    # folder PATH. It has no -p, so that an agent without the shared mount fails instead of writing to its own disk.
    folder)
      [ -d "$2" ] || mkdir -m 750 "$2" || [ -d "$2" ]
      shift 2
      ;;
    # enter PATH
    enter)
      cd -P "$2"
      GPUJOB_WORKSPACE=$PWD
      shift 2
      ;;
    # record KIND. Chooses the record that placing.sh works with. A user who cannot write it replaces nothing.
    record)
      if ! command -v sha256sum >/dev/null; then
        echo "gpujob: cannot start: an upload or a download into a workspace needs sha256sum; install it" >&2
        exit 1
      fi
      gpujob_record=${PWD%/*}/.${PWD##*/}.$2
      touch "$gpujob_record" 2>/dev/null || gpujob_record=/dev/null
      shift 2
      ;;
    # Records the files of an upload that was unpacked before workspaces had records.
    adopt)
      mkdir "$gpujob_own/earlier"
      tar -xf "$gpujob_own/earlier.tar" -C "$gpujob_own/earlier"
      gpujob_record_of "$gpujob_own/earlier" | tee "$gpujob_own/adopted" >>"$gpujob_record"
      rm -rf "$gpujob_own/earlier" "$gpujob_own/earlier.tar"
      shift
      ;;
    # Without the earlier upload, a file that was kept may be old code and no step's work.
    keptnone)
      if [ -s "$gpujob_own/kept" ]; then
        echo "gpujob: these may be old code, since the store no longer has the last upload; start over with a new runId" >&2
        exit 1
      fi
      shift
      ;;
    # Deletes what the last upload brought and no step has changed, and what a task that was cut short has left.
    clear)
      rm -rf "./.gpujob-${MESOS_EXECUTOR_ID%%.*}".*
      gpujob_matching <"$gpujob_record" >"$gpujob_own/unchanged"
      tr '\n' '\0' <"$gpujob_own/unchanged" | xargs -0 -r rm -f
      sed 's,/[^/]*$,,' "$gpujob_own/unchanged" | gpujob_sort -ru | tr '\n' '\0' | xargs -0 -r rmdir -p 2>/dev/null || :
      : >"$gpujob_record"
      shift
      ;;
    # Mesos puts downloads in the sandbox. They are copied, not moved, since a volume could be mounted among them.
    # Some shared file systems cannot keep modes and times, and get a plain copy.
    downloads)
      mkdir "$gpujob_new"
      find "$MESOS_SANDBOX/" -mindepth 1 -maxdepth 1 ! -type s ! -name stdout ! -name stderr ! -name 'std*.logrotate.*' \
        ! -name .gpujob.task ! -name gpujob-workspace ! -name gpujob-mounts \
        -exec sh -c 'cp -a "$@" "$0" 2>/dev/null || cp -RPf "$@" "$0"' "$gpujob_new" {} +
      shift
      ;;
    # unpack ASIDE. Unless ASIDE is empty, the files wait in $gpujob_new for `place`. They get the present time, or Python
    # would keep the bytecode of an earlier version of the same size.
    unpack)
      if ! command -v tar >/dev/null; then
        echo "gpujob: cannot start: upload needs tar; add it to the image, or give the job a workspace" >&2
        exit 1
      fi
      mkdir -p "./${2:+$gpujob_new}"
      tar -xmf "$gpujob_own/upload.tar" -C "./${2:+$gpujob_new}"
      rm "$gpujob_own/upload.tar"
      shift 2
      ;;
    # lender NAME. This and the next three instructions are for borrowing.sh.
    lender)
      gpujob_lender=$2
      shift 2
      ;;
    # unlink PATH
    unlink)
      gpujob_unlink "$2"
      shift 2
      ;;
    # Clears the way for what waits in $gpujob_new. A link to a folder becomes a folder of links. A link to a file stays if
    # a step has written that file, since the step may be this job's own. find prints a folder before its contents.
    unlinkall)
      (cd "$gpujob_new" && find .) | while IFS= read -r path; do
        if [ -d "$gpujob_new/$path" ] && [ -d "$path" ] && gpujob_is_lent "$path"; then
          target=$(readlink "$path")
          rm -f "$path" && mkdir -p "$path" && (cd "$path" && gpujob_link_all "../$target")
        elif [ ! -e "$path" ]; then
          gpujob_unlink "$path"
        fi
      done
      {
        gpujob_record_of "$gpujob_new"
        cat "../.$gpujob_lender".* "$gpujob_own/adopted" 2>/dev/null | gpujob_waiting
      } >"$gpujob_own/brought"
      (cd "../$gpujob_lender" && gpujob_matching) <"$gpujob_own/brought" | while IFS= read -r path; do
        gpujob_unlink "$path"
      done
      shift
      ;;
    linkall)
      gpujob_link_all "../$gpujob_lender"
      shift
      ;;
    place)
      gpujob_place
      shift
      ;;
    # link PATH MOUNT. MOUNT is within the sandbox.
    link)
      mkdir -p "${2%/*}"
      if [ "$(readlink "$2")" != "$MESOS_SANDBOX/$3" ]; then
        if [ -L "$2" ]; then rm -f "$2"; elif [ -e "$2" ]; then rmdir "$2"; fi
        ln -sn "$MESOS_SANDBOX/$3" "$2" || [ -L "$2" ]
      fi
      shift 3
      ;;
    # file PATH MODE ENCODING CONTENT. MODE is for chmod, and ENCODING is base64. Either may be empty.
    file)
      mkdir -p "${2%/*}"
      if [ "$4" ]; then printf %s "$5" | base64 -d; else printf %s "$5"; fi >"$gpujob_new"
      [ -z "$3" ] || chmod "$3" "$gpujob_new"
      mv -f "$gpujob_new" "$2"
      shift 5
      ;;
    # shm MIB COMPLAINT. df gives 0 for a /dev/shm that has no limit.
    shm)
      gpujob_f=$(df -Pk /dev/shm 2>/dev/null | { read -r _ && read -r _ size _; echo $((size / 1024)); })
      if [ "$gpujob_f" -gt 0 ] && [ "$gpujob_f" -lt "$2" ]; then
        echo "gpujob: cannot start: /dev/shm has ${gpujob_f}Mi, $3" >&2
        exit 1
      fi
      shift 3
      ;;
    # defaults USER THREADS. An empty USER means whoever this is.
    defaults)
      gpujob_f=${2:-$(id -un 2>/dev/null || :)}
      export USER="${USER-$gpujob_f}" LOGNAME="${LOGNAME-$gpujob_f}"
      export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}" OMP_NUM_THREADS="${OMP_NUM_THREADS-$3}"
      gpujob_f=$({ getent passwd "$gpujob_f" || grep "^$gpujob_f:" /etc/passwd; } 2>/dev/null || :)
      gpujob_f=${gpujob_f%:*}
      gpujob_f=${gpujob_f##*:}
      [ -d "$gpujob_f" ] && [ -w "$gpujob_f" ] || gpujob_f=$gpujob_own/home
      export HOME="${HOME-$gpujob_f}"
      shift 3
      ;;
    # The controller reads this folder through the agent when the task has succeeded.
    outputs)
      export GPUJOB_OUTPUTS="$gpujob_own/outputs"
      mkdir -p "$GPUJOB_OUTPUTS"
      shift
      ;;
    # The controller looks at this file's time through the agent.
    heartbeat)
      export GPUJOB_HEARTBEAT="$gpujob_own/heartbeat"
      : >"$GPUJOB_HEARTBEAT"
      shift
      ;;
    # deadline SECONDS. The controller's own value counts from the launch, and so is early by the time of the downloads.
    deadline)
      # shellcheck disable=SC2034 # The variable is already exported.
      if gpujob_f=$(date +%s 2>/dev/null); then GPUJOB_DEADLINE=$((gpujob_f + $2)); fi
      shift 2
      ;;
    # warning SIGNAL SECONDS. The signal would end a process that has no handler for it, such as the shell of a script.
    # So it goes to those that have one, but not to their children, which may be workers that inherited it.
    #
    # Bash with an EXIT trap handles nearly every signal, only to end. Such a process is known by its handler for
    # SIGVTALRM, and gets the signal only if no other has a handler.
    warning)
      gpujob_warn() {
        gpujob_stop=1 alive='' sure='' unsure=''
        gpujob_scan 2>/dev/null
        bit=10
        [ "$1" = USR1 ] || bit=12
        for pid in $alive; do
          while read -r key value; do
            case $key in
            PPid:) parent=$value ;;
            SigCgt:) caught=$((0x${value#????????})) ;;
            esac
          done 2>/dev/null <"/proc/$pid/status" || continue
          if [ $((caught >> (bit - 1) & 1)) = 0 ]; then continue; fi
          if [ $((caught >> 25 & 1)) = 0 ]; then sure="$sure $pid:$parent"; else unsure="$unsure $pid:$parent"; fi
        done
        handlers=${sure:-$unsure}
        [ "$handlers" ] || echo "gpujob: no process has a handler for SIG$1, so the warning was not sent" >&2
        for pair in $handlers; do
          case $handlers in
          *" ${pair#*:}:"*) ;;
          *) kill -s "$1" "${pair%:*}" ;;
          esac
        done
      }
      # The outer subshell ends at once, so that the program has no child that it does not know of.
      ( (set +e; sleep "$3" && gpujob_warn "$2") </dev/null >/dev/null &)
      shift 3
      ;;
    # The script has no #! line. bash is looked for now, since the job may change PATH.
    shell)
      gpujob_shell=$(command -v bash) || gpujob_shell=/bin/sh
      shift
      ;;
    # export NAME NUMBER. The value is in GPUJOB_<NUMBER>, and the controller chose the number.
    export)
      eval "export \"\$2=\$GPUJOB_$3\""
      unset "GPUJOB_$3"
      shift 3
      ;;
    run)
      shift
      export -p >&5 || :
      exec 5>&-
      case ${gpujob_shell-} in
      */bash) exec "$gpujob_shell" -eo pipefail "$@" ;;
      /bin/sh) exec /bin/sh -e "$@" ;;
      *) exec "$@" ;;
      esac
      ;;
    *) exit ;;
    esac
  done
}

# Lists the step's live processes in $alive, and adds up their work in $ticks: one for each hundredth of a second of CPU
# time, and one for each 10 kB read. Mesos gives this shell a session of its own. Processes that have left it are known
# by the mark, or by writing to the step's stderr.
#
# Unless the step is being stopped, it also kills what the program has left behind, as Mesos is about to. That is each
# process whose parent has gone and whose input is a device: what `&` starts reads /dev/null. One that has only just been
# forked may not have its pipe yet, so it must have been seen before, and at first it must not be runnable.
gpujob_scan() {
  seen=$alive alive='' ticks=0
  marked=$(grep -lsF "GPUJOB_MARK=$MESOS_EXECUTOR_ID;" /proc/[0-9]*/environ)
  for p in /proc/[0-9]*; do
    pid=${p#/proc/}
    if [ "$pid" = $$ ] || ! kill -0 "$pid" || ! read -r stat <"$p/stat"; then continue; fi
    # The fields are now the state, the parent, the group, the session, and from the twelfth on the CPU times.
    # shellcheck disable=SC2086
    set -- ${stat##*) }
    if [ $# -lt 15 ] || [ "$1" = Z ]; then continue; fi
    case $marked in
    *"$p/"*) ;;
    *) [ "$4" = $$ ] || [ "$p/fd/2" -ef "/proc/$!/fd/0" ] || continue ;;
    esac
    read -r _ bytes <"$p/io" || bytes=0
    alive="$alive $pid " ticks=$((ticks + ${12} + ${13} + ${14} + ${15} + bytes / 10000))
    case $seen in
    *" $2 "*) ;;
    *" $pid "*)
      if [ -z "$gpujob_stop" ] && [ -c "$p/fd/0" ]; then
        if [ "$1" != R ] || [ "$tenths" -ge 10 ]; then kill -9 "$pid"; fi
      fi
      ;;
    esac
  done
}

# Mesos destroys the container when this shell exits. So it stays while a stopped program writes its checkpoint, and
# while something still reads a pipe, as sort does after `x > >(sort >file)`. A daemon that has only inherited a pipe
# would never end, so the wait is over when 30 seconds pass with less than 3 of CPU time or 3 MB read.
gpujob_wait() {
  alive='' tenths=0 last=0
  while gpujob_scan 2>/dev/null; [ "$alive" ]; do
    # A scan is costly on a busy agent, so after five seconds there is only one a second.
    if [ "$tenths" -lt 50 ] && sleep 0.1 2>/dev/null; then tenths=$((tenths + 1)); else sleep 1; tenths=$((tenths + 10)); fi
    if [ -z "$gpujob_stop" ] && [ $((tenths % 300)) = 0 ]; then
      used=$((ticks - last)) last=$ticks
      if [ "${used#-}" -lt 300 ]; then verb='giving up on'; else verb='waiting for'; fi
      echo "gpujob: $verb a process that the step left reading a pipe" | tee -a "$gpujob_own/both" >&2
      [ "$verb" = 'waiting for' ] || return
    fi
  done
}

# An agent under systemd passes on a limit of 1,024 open files, which a data loader soon reaches.
ulimit -Sn 1048576 2>/dev/null || ulimit -Sn "$(ulimit -Hn)"
ulimit -Sl "$(ulimit -Hl)"

# Mesos's stdout and stderr are plain files, which `>/dev/stdout` would empty, and Mesos writes to stderr too. So the
# step writes to pipes, and tee copies those to Mesos's files and to the step's own. An image without these tools gets
# Mesos's files as they are.
#
# Commands that join the task read its variables from descriptor 5 of this shell.
exec 3>&1 4>&2 5>/dev/null
if { mkdir -p "$gpujob_own/home" "$gpujob_own/scratch" && command -v tee && mkfifo "$gpujob_own/1" "$gpujob_own/2"; } >/dev/null 2>&1; then
  (trap '' TERM; exec tee -a "$gpujob_own/both" <"$gpujob_own/1") &
  (trap '' TERM; exec tee -a "$gpujob_own/both" "$gpujob_own/stderr" <"$gpujob_own/2" >&2) &
  exec 3>"$gpujob_own/1" 4>"$gpujob_own/2" 5>"$gpujob_own/5"
  rm "$gpujob_own"/[125]
  echo $$ >"$gpujob_own/pid"
fi

trap gpujob_stop=1 TERM
(shift 2; exec </dev/null >&3 2>&4 3>&- 4>&-; gpujob_run "$@")
code=$?
exec 3>&- 4>&-
gpujob_wait
# A workspace holds only what the user put there.
[ "$1" ] && cd "$MESOS_SANDBOX" && cd "$1" 2>&- && rm -rf "$gpujob_new" ${2:+"$2"}
exit $code
