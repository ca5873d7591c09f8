# shellcheck shell=sh
# Runs gpujob_main, and after a SIGTERM stays until everything that it started has ended. Mesos destroys the container
# as soon as this process exits, and a shell in between dies at once, so without this a checkpoint would be cut short.
gpujob_session() {
  read -r gpujob_stat 2>/dev/null <"$1" || return
  # shellcheck disable=SC2086
  set -- ${gpujob_stat##*) }
  gpujob_found=$4
  [ "$1" != Z ]
}
gpujob_others() {
  # The mark finds processes that have started a session of their own.
  grep -qsF "GPUJOB_MARK=$MESOS_EXECUTOR_ID;" /proc/[0-9]*/environ 2>/dev/null && return
  gpujob_session /proc/self/stat || return
  gpujob_own=$gpujob_found gpujob_self=${gpujob_stat%% *}
  for gpujob_file in /proc/[0-9]*/stat; do
    [ "$gpujob_file" = "/proc/$gpujob_self/stat" ] && continue
    gpujob_session "$gpujob_file" && [ "$gpujob_found" = "$gpujob_own" ] && return
  done
  return 1
}
gpujob_stopping=
trap 'gpujob_stopping=1' TERM
(gpujob_main "$@")
gpujob_code=$?
while [ -n "$gpujob_stopping" ] && gpujob_others; do sleep "0.2" 2>/dev/null || sleep "1"; done
exit "$gpujob_code"
