{{- $mesos := .Values.mesos }}
{{- $proxy := .Values.imageProxy }}
{{- $proxyCaSecret := and $proxy.address $proxy.caSecret }}
{{- $flags := dict
  "mesos-role" (join "," $mesos.roles)
  "mesos-principal" $mesos.principal
  "mesos-silence-seconds" (int $mesos.silenceSeconds)
  "namespace" .Release.Namespace
  "watch-namespace" (join "," .Values.watchNamespaces)
  "metrics-address" (printf "%s:%d" .Values.metrics.host (int .Values.metrics.port))
  "lease-duration-seconds" (int .Values.leaseDurationSeconds)
  "unreachable-grace-seconds" (int .Values.unreachableGraceSeconds)
  "infrastructure-retries" (int .Values.infrastructureRetries)
  "drain-after-seconds" (int .Values.drainAfterSeconds)
  "promote-after-hours" (int .Values.promoteAfterHours)
  "share-half-life-hours" (int .Values.shareHalfLifeHours)
  "min-run-seconds" (int .Values.minRunSeconds)
  "reclaim-idle-minutes" .Values.reclaimIdleMinutes
  "quarantine-seconds" (int .Values.quarantineSeconds)
  "model-attribute" .Values.modelAttribute
  "task-user" (join "," .Values.taskUsers)
  "trusted-namespaces" (join "," .Values.trustedNamespaces)
  "keep-leaked-volumes-hours" (int .Values.keepLeakedVolumesHours)
  "allow-user" (join "," .Values.allowUsers)
  "allow-host-path" (join "," .Values.allowHostPaths)
  "log-tail" .Values.logTail
  "memory-sample-seconds" (int .Values.memorySampleSeconds)
  "python-index" .Values.pythonIndex
  "python-cache" .Values.pythonCache
  "python-cache-size" .Values.pythonCacheSize
  "image-proxy" $proxy.address
  "image-proxy-ca-file" (and $proxyCaSecret "/etc/gpujob/images-ca/ca.crt")
  "default-registry" (and $proxy.address $proxy.defaultRegistry)
  "executor-path" .Values.executorPath
  "advertise-address" .Values.advertiseAddress }}
{{- $otherPorts := list }}
{{- if not .Values.executorPath }}
{{- $port := int .Values.executorService.port }}
{{- $_ := set $flags "executor-address" (printf "%s:%d" .Values.executorService.host $port) }}
{{- $otherPorts = list (dict "name" "executor" "containerPort" $port) }}
{{- else if .Values.advertiseAddress }}
{{- fail "set either executorPath or advertiseAddress, not both" }}
{{- end }}
{{- $env := list }}
{{- if include "gpujob.advertisesNodePort" . }}
{{- $_ := set $flags "executor-service" (include "gpujob.executorService" .) }}
{{- /* This variable is the flag "node-ip". */}}
{{- $env = list (dict "name" "GPUJOB_NODE_IP" "valueFrom" (dict "fieldRef" (dict "fieldPath" "status.hostIP"))) }}
{{- end }}
{{ include "gpujob.deployment" (dict
  "root" .
  "metadata" (include "gpujob.metadata" . | fromYaml)
  "replicas" .Values.replicas
  "command" "controller"
  "account" (include "gpujob.name" .)
  "selector" (include "gpujob.selector" . | fromYaml)
  "flags" $flags
  "secrets" (dict "images-ca" $proxyCaSecret)
  "resources" .Values.resources
  "port" (dict "name" "metrics" "containerPort" (int .Values.metrics.port))
  "otherPorts" $otherPorts
  "env" $env
  "scheme" "HTTP") }}
