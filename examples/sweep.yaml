# Tries six learning rates, two at a time, then picks the best. The indexes share the workspace.
# yaml-language-server: $schema=../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: sweep}
spec:
  workspace: {size: 100Mi}
  steps:
    - name: try
      array: {values: ["0.001", "0.003", "0.01", "0.03", "0.1", "0.3"], parallelism: 2, maxFailed: 1}
      resources: {gpu: 1}
      script: |
        #!/usr/bin/env python3
        import os
        rate, weight = float(os.environ["GPUJOB_VALUE"]), 0.0
        for _ in range(20):
            weight -= rate * 2 * (weight - 3)
        print(abs(weight - 3), rate, file=open(f"loss-{os.environ['GPUJOB_INDEX']}.txt", "w"))
    - name: pick
      script: sort -g loss-*.txt | sed -n 1p | tee best.txt
