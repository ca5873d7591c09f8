# shellcheck shell=sh
# The first program of a session in a task that runs an entrypoint: sh -c THIS_FILE gpujob MARK PROGRAM ARGUMENT...
#
# MARK tells the server that Mesos's launcher, the parent of this shell, has done its work. With a terminal, the server
# then sets the size and types an end of file. The launcher survives the signal of a new size only once it has gone to
# sleep in its wait for this shell.
if [ -t 0 ]; then
  while read -r _ _ gpujob_state _ <"/proc/$PPID/stat" && [ "$gpujob_state" = R ]; do :; done 2>/dev/null
  printf %s "$1" >&2
  read -r _
else
  printf %s "$1" >&2
fi
shift
cd "$MESOS_SANDBOX" || exit
exec "$@"
