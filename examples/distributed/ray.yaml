# A Ray cluster that lives as long as one step, on agents whose Python has Ray. The head takes no GPU.
# Whoever has the token can run code in it, so put in a random one of your own.
apiVersion: v1
kind: Secret
metadata: {name: ray}
stringData: {token: not-a-real-token}
---
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: ray}
spec:
  steps:
    - name: sum
      timeoutSeconds: 3600
      resources: {cpu: 1, memory: 2Gi}
      env:
        - {name: RAY_AUTH_MODE, value: token}
        - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ray, key: token}}}
        - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
      groups:
        - name: head
          script: |
            . ./node.sh
            start_node --head --port "$GPUJOB_PORT" --num-cpus 0 --include-dashboard false
            python3 sum.py
        - name: worker
          count: 2
          helper: true
          resources: {gpu: 1}
          script: |
            . ./node.sh
            until (: <"/dev/tcp/${RAY_ADDRESS%:*}/${RAY_ADDRESS##*:}") 2>/dev/null; do sleep 1; done
            start_node --address "$RAY_ADDRESS" --num-cpus "$GPUJOB_CPUS"
            sleep infinity
      files:
        - name: node.sh
          content: |
            export RAY_ADDRESS=$GPUJOB_GROUP_HEAD RAY_TMPDIR=/tmp/ray-$USER
            mkdir -p "$RAY_TMPDIR"
            # Members can share an agent, so Ray is told their share of it, and chooses free ports for its workers.
            # They start in turn, since two at once would choose the same names for their sockets.
            start_node() {
              env -u RAY_ADDRESS flock --close "$RAY_TMPDIR" ray start --node-ip-address "$GPUJOB_HOST" --num-gpus "$GPUJOB_GPUS" \
                --object-store-memory $((GPUJOB_MEMORY_MIB * 1024 * 1024 / 8)) --min-worker-port 0 --max-worker-port 0 "$@"
            }
        - name: sum.py
          content: |
            import os
            import ray

            ray.init()

            @ray.remote(num_gpus=1)
            class Adder:
                def add(self, numbers):
                    return sum(numbers), os.environ["GPUJOB_GROUP_RANK"]

            count = len(os.environ["GPUJOB_GROUP_WORKER"].split(","))
            adders = [Adder.remote() for _ in range(count)]
            sums, ranks = zip(*ray.get([adder.add.remote(range(n, 1000, count)) for n, adder in enumerate(adders)]))
            print(f"the sum is {sum(sums)}, from {len(set(ranks))} workers with {ray.cluster_resources()['GPU']:.0f} GPUs")
