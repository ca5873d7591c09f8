# shellcheck shell=sh
# Runs a command beside a task, in its directory and with its variables: sh -c THIS_FILE gpujob PROGRAM ARGUMENT...
#
# The wrapper holds those variables in a file that has no name, since they include Secrets. A task without the wrapper has
# only its executor's variables, which this shell has inherited.
cd "$MESOS_SANDBOX" || exit
# The task's user may have written that file, so nobody else may run it.
if [ -O . ] && [ -f .gpujob.task/pid ] && read -r gpujob_pid <.gpujob.task/pid; then
  # shellcheck disable=SC1090
  command . "/proc/$gpujob_pid/fd/5"
  cd "${GPUJOB_WORKSPACE:-.}" || exit
fi
# With the mark, the wrapper would take the command for one of the step's processes, and wait for it.
unset GPUJOB_MARK
exec "$@"
