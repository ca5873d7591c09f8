# A Spark standalone cluster that lives as long as one step, on agents that have Java and PySpark on their PATH.
# Rank 0 runs the master and the driver, and every other rank a worker.
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: spark}
spec:
  steps:
    - name: count
      nodes: 3
      resources: {cpu: 1, memory: 2Gi}
      timeoutSeconds: 3600
      script: |
        SPARK_LOCAL_IP=$(echo "$GPUJOB_HOSTS" | cut -d, -f$((NODE_RANK + 1)))
        export SPARK_LOCAL_IP SPARK_LOCAL_DIRS=$PWD SPARK_DAEMON_MEMORY=256m
        master=spark://$MASTER_ADDR:$MASTER_PORT
        master_is_up() { (: <"/dev/tcp/$MASTER_ADDR/$MASTER_PORT") 2>/dev/null; }
        trap 'kill $(jobs -p)' EXIT

        if [ "$NODE_RANK" = 0 ]; then
          spark-class org.apache.spark.deploy.master.Master --host "$MASTER_ADDR" --port "$MASTER_PORT" --webui-port 0 &
        fi
        until master_is_up; do sleep 1; done
        if [ "$NODE_RANK" = 0 ]; then
          spark-submit --master "$master" --executor-memory 512m --driver-memory 512m --conf spark.ui.enabled=false count.py
        else
          spark-class org.apache.spark.deploy.worker.Worker "$master" --host "$SPARK_LOCAL_IP" --webui-port 0 \
            --cores "$GPUJOB_CPUS" --memory 1g --work-dir work &
          while master_is_up; do sleep 1; done
        fi
      files:
        - name: count.py
          content: |
            import os
            from pyspark import SparkConf, SparkContext

            workers = int(os.environ["NNODES"]) - 1
            # Wait for every worker before starting.
            conf = SparkConf().setAll([
                ("spark.cores.max", str(workers * int(os.environ["GPUJOB_CPUS"]))),
                ("spark.scheduler.minRegisteredResourcesRatio", "1"),
                ("spark.scheduler.maxRegisteredResourcesWaitingTime", "600s"),
            ])
            with SparkContext(appName="count", conf=conf) as spark:
                numbers = spark.parallelize(range(1000), 4 * workers)
                ranks = numbers.map(lambda _: os.environ["NODE_RANK"]).distinct().count()
                print(f"the sum is {numbers.sum()}, from {ranks} workers")
