# shellcheck shell=sh disable=SC2154
# Part of wrapper.sh. Puts the files of an upload or of downloads into a workspace, which is the working directory.
#
# A file is replaced or deleted only if the same kind of transfer wrote it, and its content has not changed since. Any
# other file is a step's work. So each kind keeps a record beside the workspace, with a line "CHECKSUM  ./PATH" for each
# file that it wrote. A name that cannot stand on such a line is in no record, and so its file is never replaced.
#
# The functions run in subshells, so that their variables do not reach the step.

gpujob_exists() { [ -e "$1" ] || [ -L "$1" ]; }
gpujob_sort() { LC_ALL=C sort "$@"; }
gpujob_paths() { cut -d ' ' -f 3-; }

# Reads paths, and prints a record's line for each that is a file or a link. A path behind a link is left out, since the
# link may lead to someone else's files.
gpujob_sums() (
  while IFS= read -r path; do
    case $path in ./*) ;; *) continue ;; esac
    folder=$path
    while folder=${folder%/*} && [ "$folder" != . ]; do [ ! -L "$folder" ] || continue 2; done
    if [ -L "$path" ]; then
      sum=$(readlink "$path" | sha256sum)
      printf '@%s  %s\n' "${sum%% *}" "$path"
    elif [ -f "$path" ]; then
      printf '%s\0' "$path" >&6
    fi
  done 6>"$gpujob_own/files"
  xargs -0 -r sha256sum <"$gpujob_own/files" || :
)

# Prints a record of all that is in the folder $1.
gpujob_record_of() (
  cd "$1" && find . ! -type d ! -path '*[[:cntrl:]\\]*' | gpujob_sums
)

# Reads lines of a record, and prints the paths of those that describe the workspace as it is.
gpujob_matching() (
  gpujob_sort -u >"$gpujob_own/expected"
  gpujob_paths <"$gpujob_own/expected" | gpujob_sort -u | gpujob_sums >"$gpujob_own/found"
  gpujob_sort "$gpujob_own/expected" "$gpujob_own/found" | uniq -d | gpujob_paths
)

# Reads lines of a record, and prints those whose file is still waiting in $gpujob_new.
gpujob_waiting() (
  while IFS= read -r line; do
    path=$gpujob_new/${line#*  }
    if [ -L "$path" ] || [ -f "$path" ]; then printf '%s\n' "$line"; fi
  done
)

# Moves what is in the folder $1 of $gpujob_new into the workspace, and replaces nothing. Prints the paths that were taken.
gpujob_merge() (
  find "$gpujob_new/$1" -mindepth 1 -maxdepth 1 -exec sh -c 'mv -n "$@" "$0" 2>/dev/null || :' "$1/" {} +
  for entry in "$gpujob_new/$1"/* "$gpujob_new/$1"/.[!.]* "$gpujob_new/$1"/..?*; do
    path=$1/${entry##*/}
    if ! gpujob_exists "$entry"; then
      continue
    elif [ -d "$entry" ] && [ ! -L "$entry" ] && [ -d "$path" ]; then
      gpujob_merge "$path"
    elif gpujob_exists "$path"; then
      printf '%s\n' "$path"
    else
      mv "$entry" "$path"
    fi
  done
)

# Moves all of $gpujob_new into the workspace, adds it to $gpujob_record, and names the files that were kept instead.
gpujob_place() (
  incoming=$gpujob_own/incoming
  find "$gpujob_new" -type d ! -perm -u+w -exec chmod u+w {} +
  gpujob_record_of "$gpujob_new" >"$incoming"
  # A file is replaced by renaming, since other indexes or ranks may be reading it.
  gpujob_waiting <"$gpujob_record" | gpujob_matching | while IFS= read -r path; do
    mv -f "$gpujob_new/$path" "${path%/*}/"
  done
  # A file is recorded before it is moved, so that the record is still whole if the task is cut short.
  while IFS= read -r line; do
    path=${line#*  }
    if ! gpujob_exists "$path" || ! gpujob_exists "$gpujob_new/$path"; then printf '%s\n' "$line"; fi
  done <"$incoming" | gpujob_sort - "$gpujob_record" "$gpujob_record" | uniq -u >"$gpujob_own/added"
  cat "$gpujob_own/added" >>"$gpujob_record"
  gpujob_merge . >"$gpujob_own/taken"
  gpujob_waiting <"$incoming" | gpujob_matching | gpujob_sort - "$gpujob_own/taken" | uniq -u | tee "$gpujob_own/kept" | {
    count=0
    while IFS= read -r path; do
      count=$((count + 1))
      [ $count -gt 20 ] || printf 'gpujob: not replaced, since a step has written it: %.200s\n' "${path#./}"
    done
    [ $count -le 20 ] || echo "gpujob: files not replaced in all: $count"
  } >&2
  rm -rf "$gpujob_new"
)
