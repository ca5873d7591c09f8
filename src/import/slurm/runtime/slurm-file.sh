#!/usr/bin/env bash
# slurm-file PATTERN: fills in a name such as logs/%x-%j.out, prepares that file to be appended to, and prints its name.

_rest=$1 _name=''
if [[ $_rest == none ]]; then
  _rest=/dev/null
elif [[ $_rest == *\\* ]]; then
  _name=${_rest//\\/} _rest=''
fi
while [[ $_rest =~ ^([^%]*)%([0-9]*)(.)(.*)$ ]]; do
  _name+=${BASH_REMATCH[1]} _width=${BASH_REMATCH[2]} _letter=${BASH_REMATCH[3]} _rest=${BASH_REMATCH[4]}
  _number='' _text=''
  case $_letter in
  %) _text=% ;;
  A) _number=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} ;;
  a) _number=${SLURM_ARRAY_TASK_ID:-4294967294} ;;
  b) _number=$((${SLURM_ARRAY_TASK_ID:-0} % 10)) ;;
  j) _number=$SLURM_JOB_ID ;;
  J) _number=$SLURM_JOB_ID _text=${SLURM_STEP_ID:+.$SLURM_STEP_ID} ;;
  N) _text=${SLURMD_NODENAME%%.*} ;;
  n) _number=$SLURM_NODEID ;;
  r) _number=${SLURM_RESTART_COUNT:-0} ;;
  s) _text=${SLURM_STEP_ID:-batch} ;;
  t) _number=$SLURM_PROCID ;;
  u) _text=$USER ;;
  x) _text=$SLURM_JOB_NAME ;;
  *) _text=%$_width$_letter ;;
  esac
  if [[ $_number ]]; then printf -v _number '%0*d' $((10#0$_width > 10 ? 10 : 10#0$_width)) "$_number"; fi
  _name+=$_number$_text
done
_name+=$_rest

# A later attempt keeps what the earlier ones wrote, unless it is told otherwise.
_mode=${SBATCH_OPEN_MODE:-$([[ $SLURM_RESTART_COUNT ]] && echo append)}
if ! mkdir -p -- "$(dirname -- "$_name")" || ! { if [[ $_mode == append ]]; then : >>"$_name"; else : >"$_name"; fi; }; then
  echo "gpujob: $(id -un) cannot write $_name in $PWD; choose another --output, --error or --chdir" >&2
  exit 1
fi
printf '%s\n' "$_name"
