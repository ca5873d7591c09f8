# shellcheck shell=sh disable=SC2154
# Part of wrapper.sh. A job with workspace.from that brings files works in a folder of its own, so that its files replace
# nobody's. That folder has links to the files of the folder $gpujob_lender beside it.

# Removes the link $1 if it leads to the lender's folder, so that nothing is written through it.
gpujob_unlink() {
  if [ -L "$1" ]; then
    case $(readlink "$1") in *../"$gpujob_lender"/*) rm -f "$1" ;; esac
  fi
}

# Links to whatever the folder $1 has and the working directory lacks, and does the same in folders that both have.
# Python would take the lender's bytecode, or its package NAME, in place of this job's NAME.py, so those get no link.
gpujob_link_all() (
  find "$1/" -mindepth 1 -maxdepth 1 ! -name __pycache__ ! -name '.gpujob-*' -exec sh -c '
    for entry; do [ ! -d "$entry" ] || [ ! -f "${entry##*/}.py" ] || continue; printf "%s\0" "$entry"; done
  ' sh {} + | xargs -0 -r sh -c 'ln -s "$@" . 2>/dev/null || :' sh
  for name in * .[!.]*; do
    if [ -f "$name.py" ] && [ -d "$name" ]; then gpujob_unlink "./$name"; fi
    if [ "$name" != __pycache__ ] && [ -d "$name" ] && [ ! -L "$name" ] && [ -d "$1/$name" ]; then
      (cd "./$name" && gpujob_link_all "../$1/$name")
    fi
  done
)
