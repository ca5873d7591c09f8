# Training with a parameter server, on agents whose Python has TensorFlow. Only the workers take GPUs.
# The parameter server and the workers serve for ever, so they are helpers: the step ends with the chief.
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: tensorflow}
spec:
  steps:
    - name: train
      timeoutSeconds: 3600
      resources: {cpu: 1, memory: 2Gi}
      groups:
        - {name: chief}
        - {name: ps, helper: true}
        - {name: worker, count: 2, helper: true, resources: {gpu: 1}}
      script: |
        #!/usr/bin/env python3
        import json, os

        cluster = {name: os.environ[f"GPUJOB_GROUP_{name.upper()}"].split(",") for name in ("chief", "ps", "worker")}
        task = {"type": os.environ["GPUJOB_GROUP"], "index": int(os.environ["GPUJOB_GROUP_RANK"])}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        os.environ["GRPC_FAIL_FAST"] = "use_caller"

        import tensorflow as tf

        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if task["type"] != "chief":
            tf.distribute.Server(resolver.cluster_spec(), job_name=task["type"], task_index=task["index"]).join()

        strategy = tf.distribute.ParameterServerStrategy(resolver)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        with strategy.scope():
            slope = tf.Variable(0.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)

        def learn():
            x = tf.random.normal([64])
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((slope * x - 3 * x) ** 2)
            slope.assign_sub(0.05 * tape.gradient(loss, slope))

        step = tf.function(lambda: strategy.run(learn))
        for _ in range(300):
            coordinator.schedule(step)
        coordinator.join()
        print(f"{len(cluster['worker'])} workers learned {slope.numpy():.3f}, kept on {slope.device}")
