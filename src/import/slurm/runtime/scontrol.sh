#!/usr/bin/env bash
# The two things that scripts ask of scontrol: the names of their nodes, and to be requeued.

fail() {
  echo "scontrol: $1" >&2
  exit 1
}

if [[ $1 == show && $2 == hostname* ]]; then
  tr , '\n' <<<"${3:-$SLURM_JOB_NODELIST}"
elif [[ $1 == requeue ]]; then
  if [[ $2 != "$SLURM_JOB_ID" && $2 != "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" ]]; then
    fail "a script can requeue only itself: scontrol requeue \$SLURM_JOB_ID"
  fi
  [[ ! $SBATCH_NO_REQUEUE ]] || fail "the job has --no-requeue"
  if [[ $GPUJOB_DEADLINE ]] && (($(date +%s) >= GPUJOB_DEADLINE)); then
    fail "the time limit has passed; run \`gpujob retry $GPUJOB_NAME\`, and next time requeue on a --signal"
  fi
  : >"$GPUJOB_SLURM/requeue"
  # Slurm would stop the script at once, so this does not return until that is under way.
  trap 'exit 0' TERM
  until [[ -e $GPUJOB_SLURM/stopping ]]; do sleep 0.1; done 2>/dev/null
else
  fail "under gpujob it has only \`show hostnames\` and \`requeue\`"
fi
