# The upgrade comes while `align` runs, so today's controller has to work out its values from the stored outputs.
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: workflow}
spec:
  parameters: {rate: "3e-4", publish: "false"}
  steps:
    - name: split
      outputs: [shards, listing]
      script: |
        MARK
        printf 'a\nb\n' >$GPUJOB_OUTPUTS/shards
        printf 'a.csv\r\nb.csv\r\nc.csv\r\n' >$GPUJOB_OUTPUTS/listing
    - {name: align, array: {valuesFrom: steps.split.outputs.shards}, script: "MARK; HOLD"}
    - name: infer
      needs: [{step: align, perIndex: true}]
      array: {valuesFrom: steps.split.outputs.shards}
      inputs: {RATE: parameters.rate}
      script: "MARK; test $RATE = 3e-4"
    # The release keeps the carriage returns, so this has one index, and must still have one after the upgrade.
    - name: tables
      needs: [split]
      array: {valuesFrom: 'steps.split.outputs.listing.split("\n").filter(n, n.endsWith(".csv"))'}
      script: "MARK; HOLD; test $GPUJOB_VALUE = c.csv"
    # Its task is started by the release, and its output is read after the upgrade.
    - {name: baseline, needs: [split], outputs: [loss], script: "MARK; HOLD; echo 0.25 >$GPUJOB_OUTPUTS/loss"}
    - {name: publish, needs: [infer, baseline], if: parameters.publish == "true", script: MARK}
    - {name: report, needs: [infer, baseline], inputs: {LOSS: steps.baseline.outputs.loss}, script: "MARK; test $LOSS = 0.25"}
---
# Sets the fields that this release added to the digests.
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: groups}
spec:
  preemptible: true
  steps:
    - name: first
      script: "MARK; HOLD"
      ports: [web]
      env: [{name: PORT, valueFrom: {port: web}}]
      liveness: {command: ["true"], periodSeconds: 60, timeoutSeconds: 60}
      sameAttribute: gpu_model
      timeoutSeconds: 315360000
      warning: {signal: USR1, seconds: 60}
      idleTimeoutSeconds: 315360000
      retries: {onTimeout: Continue, maxContinuations: 2}
      groups:
        - {name: chief, resources: {gpu: 1}}
        - {name: worker, count: 2, helper: true, script: "MARK; exec sleep 9999"}
---
apiVersion: gpujob.dev/v1
kind: GpuService
metadata: {name: model}
spec:
  replicas: 2
  minReadySeconds: 0
  servicePorts: {web: 8000}
  template:
    script: "MARK; exec sleep 9999"
    ports: [web]
    readiness: {command: ["true"], timeoutSeconds: 60}
---
apiVersion: v1
kind: Namespace
metadata: {name: team}
---
# It runs as the same Unix user as the jobs of the default namespace.
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: neighbour, namespace: team}
spec:
  steps: [{name: first, script: "MARK; HOLD"}, {name: second, script: MARK}]
---
# It is deleted before the upgrade, and leaves its archived output and its use of a GPU.
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: deleted}
spec:
  steps: [{name: first, script: "MARK; sleep 2; echo archived; echo warned >&2", resources: {gpu: 1}}]
