# Three steps that share a folder. The second saves a checkpoint, fails once, and resumes.
apiVersion: v1
kind: Secret
metadata: {name: tracker}
stringData: {token: not-a-real-token}
---
# yaml-language-server: $schema=../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: train}
spec:
  workspace: {size: 1Gi}
  steps:
    - name: prepare
      resources: {cpu: 8, memory: 16Gi}
      script: |
        #!/usr/bin/env python3
        print(*range(1, 101), file=open("data.txt", "x"))
    - name: train
      resources: {cpu: 4, memory: 32Gi, gpu: 2}
      retries: {limit: 1, backoffSeconds: 2}
      env: [{name: TOKEN, valueFrom: {secretKeyRef: {name: tracker, key: token}}}]
      script: |
        #!/usr/bin/env python3
        import os, sys, time
        data = [int(n) for n in open("data.txt").read().split()]
        time.sleep(3)
        if not os.path.exists("checkpoint.txt"):
            print(sum(data[:50]), file=open("checkpoint.txt", "x"))
            sys.exit("lost the tracker, using " + os.environ["TOKEN"])
        print(int(open("checkpoint.txt").read()) + sum(data[50:]), file=open("model.txt", "x"))
    - name: report
      script: |
        #!/usr/bin/env python3
        print("the sum is", open("model.txt").read().strip(), file=open("report.txt", "x"))
