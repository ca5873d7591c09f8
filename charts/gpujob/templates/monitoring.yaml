{{- $metadata := mergeOverwrite (include "gpujob.metadata" . | fromYaml) (dict "labels" .Values.metrics.labels) }}
{{- $own := printf "namespace=%q,service=%q" .Release.Namespace (include "gpujob.name" .) }}
apiVersion: v1
kind: Service
metadata: {{- include "gpujob.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "gpujob.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ int .Values.metrics.port }}, targetPort: metrics}
{{- if .Values.metrics.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels: {{- include "gpujob.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- if .Values.metrics.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  groups:
    - name: gpujob
      rules:
        - alert: GpuJobNoLeader
          expr: absent(gpujob_leader{ {{- $own -}} } == 1)
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "No gpujob controller leads. Tasks run on, but nothing is launched and no result is stored."}
        - alert: GpuJobNoMaster
          expr: max(gpujob_mesos_connected{ {{- $own -}} }) == 0
          for: 5m
          labels: {severity: critical}
          annotations: {summary: "gpujob cannot reach a Mesos master. After a week Mesos kills its tasks."}
        - alert: GpuJobBlocked
          expr: sum by (reason) (gpujob_waiting_jobs{ {{- $own -}} ,reason=~"NoOffers|CrdOutdated|QuotasUnknown|WorkspaceUnavailable"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations: {summary: "Jobs wait for something that only an operator can mend."}
        - alert: GpuJobAgentsLost
          expr: sum(increase(gpujob_attempt_failures_total{ {{- $own -}} ,reason=~"AgentLost|OutcomeUnknown|Unreachable"}[1h])) > 5
          labels: {severity: warning}
          annotations: {summary: "More than five attempts were lost with their agents within an hour."}
        - alert: GpuJobIdleGpus
          expr: >-
            sum by (job_namespace) (rate(gpujob_gpu_idle_seconds_total{ {{- $own -}} }[15m])) > 0.95
            and sum by (job_namespace) (rate(gpujob_gpu_idle_seconds_total{ {{- $own -}} }[15m]))
            > 0.5 * sum by (job_namespace) (rate(gpujob_gpu_measured_seconds_total{ {{- $own -}} }[15m]))
          for: 2h
          labels: {severity: warning}
          annotations: {summary: "A namespace has left most of its GPUs idle for two hours. `gpujob top` shows which jobs."}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{ mergeOverwrite (deepCopy $metadata) (dict "name" (printf "%s-dashboard" $metadata.name) "labels" (dict "grafana_dashboard" "1")) | toJson }}
data:
  gpujob.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
