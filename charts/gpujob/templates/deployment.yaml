{{- $mesos := .Values.mesos }}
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
  "quarantine-seconds" (int .Values.quarantineSeconds)
  "model-attribute" .Values.modelAttribute
  "task-user" (join "," .Values.taskUsers)
  "trusted-namespaces" (join "," .Values.trustedNamespaces)
  "keep-leaked-volumes-hours" (int .Values.keepLeakedVolumesHours)
  "allow-user" (join "," .Values.allowUsers)
  "allow-host-path" (join "," .Values.allowHostPaths)
  "log-tail" .Values.logTail
  "memory-sample-seconds" (int .Values.memorySampleSeconds) }}
{{- $pod := dict
  "root" .
  "command" "controller"
  "account" (include "gpujob.name" .)
  "selector" (include "gpujob.selector" . | fromYaml)
  "flags" $flags
  "secrets" dict
  "resources" .Values.resources
  "port" (dict "name" "metrics" "containerPort" (int .Values.metrics.port))
  "scheme" "HTTP" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpujob.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "gpujob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpujob.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec: {{- include "gpujob.pod" $pod | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpujob.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "gpujob.selector" . | nindent 6 }}
