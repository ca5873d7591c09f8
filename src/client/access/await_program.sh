# shellcheck shell=sh
# Runs a command once the task's program has started: sh -c THIS_FILE gpujob PROGRAM ARGUMENT...
#
# Mesos calls a task running before the wrapper has unpacked its files and set its variables. The wrapper writes the
# variables to its descriptor 5 last, so an empty descriptor means that the task is still being set up.
gpujob_file=$MESOS_SANDBOX/.gpujob.task/pid
gpujob_tries=0
# Without these tools the wrapper writes no pid. The wait is bounded, since a step can also delete that file.
if command -v tee >/dev/null && command -v mkfifo >/dev/null && command -v sleep >/dev/null; then
  until [ -s "$gpujob_file" ] || [ "$gpujob_tries" = 100 ]; do
    gpujob_tries=$((gpujob_tries + 1))
    sleep 0.1
  done
  if [ -f "$gpujob_file" ] && read -r gpujob_pid <"$gpujob_file"; then
    while [ -f "/proc/$gpujob_pid/fd/5" ] && ! [ -s "/proc/$gpujob_pid/fd/5" ]; do sleep 0.1; done
  fi
fi
exec "$@"
