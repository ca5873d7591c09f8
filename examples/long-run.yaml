# A long run in short slices. Each slice saves a checkpoint when it is warned or preempted, and the next goes on from there.
# yaml-language-server: $schema=../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: long-run}
spec:
  preemptible: true
  workspace: {size: 1Gi}
  steps:
    - name: train
      resources: {gpu: 1}
      timeoutSeconds: 15
      warning: {signal: USR1, seconds: 5}
      idleTimeoutSeconds: 60
      retries: {onTimeout: Continue}
      script: |
        #!/usr/bin/env python3
        import json, os, signal, sys, time

        must_stop = False

        def ask_to_stop(*_):
            global must_stop
            must_stop = True

        signal.signal(signal.SIGUSR1, ask_to_stop)
        signal.signal(signal.SIGTERM, ask_to_stop)

        state = json.load(open("checkpoint.json")) if os.path.exists("checkpoint.json") else {"epoch": 0, "weight": 0.0}
        while state["epoch"] < 25:
            state["weight"] += 0.3 * (3.0 - state["weight"])
            state["epoch"] += 1
            time.sleep(1)
            print("epoch", state["epoch"], "weight", round(state["weight"], 3))
            if must_stop:
                with open("checkpoint.new", "w") as file:
                    json.dump(state, file)
                os.replace("checkpoint.new", "checkpoint.json")
                sys.exit(75)  # After the warning, exit code 0 would mean that the work is done.
