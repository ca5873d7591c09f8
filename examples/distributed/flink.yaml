# A Flink cluster that lives as long as one step, on agents with a JDK and a Python that has apache-flink.
# The JobManager takes no GPU. Each TaskManager offers its GPU as one of Flink's external resources.
# While it runs, `gpujob port-forward flink 8081:web` opens Flink's dashboard.
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: flink}
spec:
  steps:
    - name: count
      timeoutSeconds: 3600
      resources: {cpu: 1, memory: 2Gi}
      groups:
        # The step ends with this member, which submits the job. The TaskManagers are then stopped.
        - name: jobmanager
          ports: [web]
          readiness: {http: {port: web, path: /overview}}
          script: |
            . ./configure.sh
            javac -cp "$FLINK_HOME/lib/*" -d classes Count.java
            jar --create --file count.jar --main-class Count -C classes .
            "$FLINK_HOME/bin/jobmanager.sh" start-foreground &
            trap 'kill $!' EXIT
            until (: <"/dev/tcp/$GPUJOB_HOST/$GPUJOB_PORT_WEB") 2>/dev/null; do kill -0 $!; sleep 1; done
            "$FLINK_HOME/bin/flink" run --parallelism "$(echo "$GPUJOB_GROUP_TASKMANAGER" | tr , '\n' | wc -l)" count.jar
        - name: taskmanager
          count: 2
          helper: true
          resources: {gpu: 1}
          script: |
            . ./configure.sh
            exec "$FLINK_HOME/bin/taskmanager.sh" start-foreground
      files:
        - name: configure.sh
          content: |
            FLINK_HOME=$(python3 -c 'import importlib.util as u; print(u.find_spec("pyflink").submodule_search_locations[0])')
            export FLINK_HOME FLINK_CONF_DIR=$PWD/conf FLINK_LOG_DIR=$PWD
            cp -r "$FLINK_HOME/conf" conf
            # Flink runs this to learn which GPUs the TaskManager has.
            printf '#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES"\n' >list-gpus
            chmod +x list-gpus
            cat >conf/config.yaml <<END
            env.java.opts.all: $(sed -n 's/^ *all: //p' "$FLINK_HOME/conf/config.yaml")
            env.pid.dir: $PWD
            io.tmp.dirs: $PWD
            jobmanager.rpc.address: ${GPUJOB_GROUP_JOBMANAGER%:*}
            jobmanager.rpc.port: ${GPUJOB_GROUP_JOBMANAGER##*:}
            jobmanager.memory.process.size: 1024m
            rest.address: ${GPUJOB_GROUP_JOBMANAGER%:*}
            rest.port: ${GPUJOB_PORT_WEB:-0}
            taskmanager.host: $GPUJOB_HOST
            taskmanager.rpc.port: $GPUJOB_PORT
            taskmanager.memory.process.size: $((GPUJOB_MEMORY_MIB * 3 / 4))m
            external-resources: gpu
            external-resource.gpu.amount: $GPUJOB_GPUS
            external-resource.gpu.driver-factory.class: org.apache.flink.externalresource.gpu.GPUDriverFactory
            external-resource.gpu.param.discovery-script.path: $PWD/list-gpus
            END
        - name: Count.java
          content: |
            import java.util.TreeMap;
            import org.apache.flink.api.common.functions.RichMapFunction;
            import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

            public class Count {
              static class NameGpu extends RichMapFunction<Long, String> {
                public String map(Long number) {
                  var gpu = getRuntimeContext().getExternalResourceInfos("gpu").iterator().next();
                  return "TaskManager " + System.getenv("GPUJOB_GROUP_RANK") + " with GPU " + gpu.getProperty("index").get();
                }
              }

              public static void main(String[] arguments) throws Exception {
                var numbers = StreamExecutionEnvironment.getExecutionEnvironment().fromSequence(1, 1000);
                var counts = new TreeMap<String, Integer>();
                for (var name : numbers.rebalance().map(new NameGpu()).executeAndCollect(1000)) {
                  counts.merge(name, 1, Integer::sum);
                }
                counts.forEach((name, count) -> System.out.println(name + " mapped " + count + " numbers"));
              }
            }
