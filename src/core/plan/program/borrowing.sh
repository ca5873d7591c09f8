# shellcheck shell=sh disable=SC2154
# Part of wrapper.sh. A job with workspace.from that brings files works in a folder of its own, so that its files replace
# nobody's. That folder has links to the files of the folder $gpujob_lender beside it.

gpujob_is_lent() {
  [ -L "$1" ] && case $(readlink "$1") in *../"$gpujob_lender"/*) ;; *) false ;; esac
}

# Removes the link $1 if it leads to the lender's folder, so that nothing is written through it.
gpujob_unlink() {
  if gpujob_is_lent "$1"; then rm -f "$1"; fi
}

# Links to whatever the folder $1 has and the working directory lacks, and does the same in folders that both have.
# Python would take the lender's bytecode, or its package NAME, in place of this job's NAME.py, so those get no link.
gpujob_link_all() (
  find "$1/" -mindepth 1 -maxdepth 1 ! -name __pycache__ ! -name '.gpujob-*' -exec sh -c '
    for entry; do
      module=${entry##*/}.py
      if [ ! -f "$entry/__init__.py" ] || [ ! -f "$module" ] || [ -L "$module" ]; then printf "%s\0" "$entry"; fi
    done
  ' sh {} + | xargs -0 -r sh -c 'ln -s "$@" . 2>/dev/null || :' sh
  for name in * .[!.]*; do
    if [ "$name" = __pycache__ ] || [ ! -d "$name" ] || [ ! -d "$1/$name" ]; then
      continue
    elif [ -f "$name.py" ] && [ ! -L "$name.py" ] && [ -f "$1/$name/__init__.py" ]; then
      gpujob_unlink "./$name"
      gpujob_unlink "./$name/__init__.py"
    elif [ ! -L "$name" ]; then
      (cd "./$name" && gpujob_link_all "../$1/$name")
    fi
  done
)
