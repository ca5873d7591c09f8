# shellcheck shell=sh
# Makes a path of a workspace readable through its agent: sh -c THIS_FILE gpujob list|open PATH RUN_PATH
#
# RUN_PATH is the workspace's path as status has it.
#
# An agent serves only what is within a sandbox. This runs in the workspace as the job's user, and leaves these in its own:
#
#   answer    A line that says how it went, and then "MODE SIZE TIME ./PATH//" and a line break for each entry
#   links     "./PATH", NUL, the target, a line break and NUL, for each link
#   problems  What the tools have complained of
#   copy      With "open", the path itself. It is removed when this is stopped

sandbox=$(cd "$MESOS_SANDBOX" && pwd -P) || exit
exec 2>"$sandbox/problems"

# Only folders are made writable, since a hard link shares its mode with the file in the workspace.
remove_copy() {
  find "$sandbox/copy.own" -type d -exec chmod u+w {} + 2>/dev/null
  rm -rf "$sandbox/copy.own"
}
trap 'remove_copy; exit' TERM

free_kibibytes() {
  df -Pk "$sandbox" | { read -r _ && read -r _ _ _ size _ && echo "$size"; }
}

# Writes the answer and never returns, since the job has to keep running while its files are read.
answer() {
  { echo "$1"; cat "$sandbox/entries" 2>/dev/null; } >"$sandbox/answer.new"
  mv "$sandbox/answer.new" "$sandbox/answer"
  while :; do
    sleep 60 &
    wait
  done
}

# A workspace that a step has replaced with a link is refused, since this script then runs wherever the link leads.
case $3 in
/*) if [ -L "$3" ] || [ -L "${3%/*}" ]; then answer outside; fi ;;
*) if [ -L "$sandbox/gpujob-workspace/$3" ]; then answer outside; fi ;;
esac
root=$(pwd -P)
[ -e "./$2" ] || answer missing
# The dot is appended so that the shell keeps a line break at the end of a name.
real=$(readlink -f "./$2" && echo .) || answer failed
real=${real%?.}
case $real/ in
"$root"/*) ;;
*) answer outside ;;
esac

if [ "$1" = open ]; then
  case $real in
  # The agent has mounted the volume, and can read it where it is.
  "$sandbox"/*) ;;
  *)
    # Hard links take no room, but only on the same file system. A copy may take half of what is free.
    if ! cp -al "$real" "$sandbox/copy.own" 2>/dev/null; then
      remove_copy
      needed=$(du -sk "$real" | { read -r size _ && echo "$size"; })
      free=$(free_kibibytes)
      [ "$needed" -le $((free / 2)) ] || answer full
      cp -a "$real" "$sandbox/copy.own" &
      copier=$!
      # The copy is given up if other readers fill the disk meanwhile, since a full disk would fail the steps here.
      while kill -0 "$copier" 2>/dev/null; do
        if [ "$(free_kibibytes)" -lt $((free / 3)) ]; then
          kill "$copier"
          wait "$copier"
          remove_copy
          answer full
        fi
        sleep 0.1
      done
      wait "$copier" || answer failed
    fi
    real=$sandbox/copy.own
    ;;
  esac
  ln -s "$real" "$sandbox/copy"
  set --
else
  set -- -maxdepth 1
fi

if [ -d "$real" ]; then
  cd "$real" || answer failed
  find . "$@" -exec stat -c '%f %s %Y %n//' {} + >"$sandbox/entries"
  # shellcheck disable=SC2016
  find . "$@" -type l -exec sh -c 'for link; do printf "%s\0" "$link"; readlink "$link"; printf "\0"; done' sh {} + >"$sandbox/links"
else
  stat -c '%f %s %Y .//' "$real" >"$sandbox/entries" || answer failed
fi
answer ok
