# Screens sequences in two stages. Each row goes on to a GPU as soon as its own alignment is done, and a row whose
# alignment fails takes none. The third sequence here is not a protein, so it fails.
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: screen}
spec:
  parameters:
    reference: MKTAYIAKQRQISFVKSHFSRQ
    sequences: |
      MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ
      MKVAYLAKQRQLSFVKAHFSRQ
      MKT?Y1AKQR
      GSHMSLFDFFKNKGSAATATDRLKLILAKERT
  workspace: {size: 100Mi}
  steps:
    - name: align
      array: {valuesFrom: parameters.sequences, maxFailed: 1}
      inputs: {REFERENCE: parameters.reference}
      files:
        - name: align.py
          content: |
            import difflib, os, pathlib, sys
            sequence = os.environ["GPUJOB_VALUE"]
            if not set(sequence) <= set("ACDEFGHIKLMNPQRSTVWY"):
                sys.exit(f"{sequence} is not a protein")
            blocks = difflib.SequenceMatcher(None, os.environ["REFERENCE"], sequence).get_matching_blocks()
            matched = "".join(sequence[block.b:block.b + block.size] for block in blocks)
            pathlib.Path(f"aligned-{os.environ['GPUJOB_INDEX']}.txt").write_text(matched)
      script: python3 align.py

    - name: score
      needs: [{step: align, perIndex: true}]
      array: {valuesFrom: parameters.sequences}
      resources: {gpu: 1}
      script: |
        #!/usr/bin/env python3
        import os, pathlib
        index, sequence = os.environ["GPUJOB_INDEX"], os.environ["GPUJOB_VALUE"]
        score = len(pathlib.Path(f"aligned-{index}.txt").read_text()) / len(sequence)
        pathlib.Path(f"score-{index}.txt").write_text(f"{score:.2f} {sequence}\n")

    - name: rank
      # The workspace may still have the scores of other sequences from an earlier run.
      inputs: {SCORED: steps.score.completedIndexes}
      outputs: [ranking]
      script: for index in $SCORED; do cat "score-$index.txt"; done | sort -gr | tee "$GPUJOB_OUTPUTS/ranking"
