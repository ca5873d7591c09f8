apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {TOKEN: not-a-real-token}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {MODE: fast}
---
apiVersion: gpujob.dev/v1
kind: GpuQuota
metadata: {name: share}
spec: {gpu: 64, cpu: 256, memory: 2Ti, weight: 3}
---
# Sets every field that enters a digest and that an agent without root can honour.
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: succeeded}
spec:
  runId: first
  retryId: first
  priority: 5
  activeDeadlineSeconds: 315360000
  defaults:
    env: [{name: A, value: b}, {name: TOKEN, valueFrom: {secretKeyRef: {name: login, key: TOKEN}}}]
    envFrom: [{prefix: APP_, configMapRef: {name: settings}}]
    agentSelector: {gpu_model: a100}
  steps:
    - name: first
      script: "MARK\n"
      resources: {cpu: 0.5, memory: 1G, gpu: 1, disk: 10Mi, sharedMemory: 16Mi, custom: {fpga: 1, licence: 1}}
      constraints:
        - {attribute: cuda, operator: Gt, values: ["11.8"]}
        - {attribute: cuda, operator: Lt, values: ["99"]}
        - {attribute: gpu_model, operator: In, values: [a100, h100]}
        - {attribute: gpu_model, operator: NotIn, values: [k80]}
        - {attribute: gpu_model, operator: Exists}
        - {attribute: broken, operator: DoesNotExist}
        - {attribute: hostname, operator: Matches, values: ["127[.0-9]+"]}
      files: [{configMap: settings}, {name: notes/read.me, content: "it's text\r\n"}]
      fetch: [{uri: "@DIR/input", extract: false, executable: true, cache: false, outputFile: in/put}]
      timeoutSeconds: 3600
      queueTimeoutSeconds: 3600
      terminationGracePeriodSeconds: 5
      retries: {limit: 2, backoffSeconds: 1, onExitCodes: [75], memoryGrowthPercent: 50, maxMemory: 4Gi, onUnreachable: Relaunch}
    - {name: values, array: {values: [x, "y"], parallelism: 1, maxFailed: 1}, command: [sh, -c], args: ["MARK; test $GPUJOB_VALUE = x"]}
    - name: skipped
      when: Failed
      image: docker.io/library/busybox:latest
      imagePullSecret: pull
      runAsUser: nobody
      volumes: [{hostPath: "@DIR", mountPath: data, readOnly: true}]
      fetch: [{uri: "https://files.example/data.tgz?sig=1"}]
      retries: {exceptExitCodes: [1]}
      script: "\n#!/bin/sh\r\nMARK\r\n"
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: failed}
spec:
  steps:
    - {name: first, script: "MARK; echo why >&2; exit 3", retries: {limit: 1, backoffSeconds: 0}}
    - {name: second, script: MARK}
    - {name: tidy, script: MARK, when: Always}
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: invalid}
spec:
  steps: [{name: first}]
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: pending}
spec:
  steps: [{name: first, script: MARK, agentSelector: {gpu_model: h100}}]
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: suspended}
spec:
  steps: [{name: first, script: MARK}, {name: second, script: "MARK; HOLD"}]
---
# Its task is started by the release, and fails after the upgrade.
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: running}
spec:
  steps:
    - {name: first, script: MARK}
    - {name: second, script: "MARK; HOLD; echo gave up with $TOKEN >&2; exit 3", resources: {gpu: 2}, envFrom: [{secretRef: {name: login}}]}
---
# Its task is started by the release, and writes to both streams before and after the upgrade.
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: printing}
spec:
  steps: [{name: first, script: "MARK; echo out 1; echo err 1 >&2; HOLD; echo out 2; echo err 2 >&2"}]
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: array}
spec:
  steps:
    - name: first
      array: {count: 40, parallelism: 30, maxFailed: 1}
      resources: {cpu: 0.1, memory: 32Mi}
      script: "MARK; test $GPUJOB_INDEX != 1; if test $GPUJOB_INDEX -ge 4; then HOLD; fi"
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: nodes}
spec:
  steps: [{name: first, nodes: 2, resources: {gpu: 1}, script: "MARK; HOLD"}]
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: volume}
spec:
  workspace: {size: 10Mi}
  steps:
    - {name: first, script: "MARK; echo kept >file"}
    - {name: second, script: "MARK; HOLD"}
    - {name: third, script: "MARK; grep kept file"}
---
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: shared}
spec:
  workspace: {sharedPath: "@DIR"}
  steps:
    - {name: first, script: "MARK; echo kept >file"}
    - {name: second, script: "MARK; HOLD"}
    - {name: third, script: "MARK; grep kept file"}
---
apiVersion: gpujob.dev/v1
kind: GpuCronJob
metadata: {name: yearly}
spec:
  schedule: "@yearly"
  timeZone: Europe/Berlin
  concurrencyPolicy: Forbid
  jobTemplate:
    metadata: {labels: {from: yearly}}
    spec:
      steps: [{name: first, script: MARK}]
