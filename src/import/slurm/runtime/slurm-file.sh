#!/usr/bin/env bash
# slurm-file PATTERN: fills in a name such as logs/%x-%j.out, prepares that file to be appended to, and prints its name.

rest=$1 name=''
if [[ $rest == *\\* ]]; then
  name=${rest//\\/} rest=''
fi
while [[ $rest =~ ^([^%]*)%([0-9]*)(.)(.*)$ ]]; do
  name+=${BASH_REMATCH[1]} width=${BASH_REMATCH[2]} letter=${BASH_REMATCH[3]} rest=${BASH_REMATCH[4]}
  number='' text=''
  case $letter in
  %) text=% ;;
  A) number=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} ;;
  a) number=${SLURM_ARRAY_TASK_ID:-4294967294} ;;
  b) number=$((${SLURM_ARRAY_TASK_ID:-0} % 10)) ;;
  j) number=$SLURM_JOB_ID ;;
  J) number=$SLURM_JOB_ID text=${SLURM_STEP_ID:+.$SLURM_STEP_ID} ;;
  N) text=${SLURMD_NODENAME%%.*} ;;
  n) number=$SLURM_NODEID ;;
  r) number=${SLURM_RESTART_COUNT:-0} ;;
  s) text=${SLURM_STEP_ID:-batch} ;;
  t) number=$SLURM_PROCID ;;
  u) text=$USER ;;
  x) text=$SLURM_JOB_NAME ;;
  *) text=%$width$letter ;;
  esac
  if [[ $number ]]; then printf -v number '%0*d' $((10#0$width > 10 ? 10 : 10#0$width)) "$number"; fi
  name+=$number$text
done
name+=$rest

# A later attempt keeps what the earlier ones wrote, unless it is told otherwise.
mode=${SBATCH_OPEN_MODE:-$([[ $SLURM_RESTART_COUNT ]] && echo append)}
if ! mkdir -p -- "$(dirname -- "$name")" || ! { if [[ $mode == append ]]; then : >>"$name"; else : >"$name"; fi; }; then
  echo "gpujob: $(id -un) cannot write $name in $PWD; choose another --output, --error or --chdir" >&2
  exit 1
fi
printf '%s\n' "$name"
