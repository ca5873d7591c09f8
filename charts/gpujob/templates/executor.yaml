{{- if not .Values.executorPath }}
# Mesos agents fetch the executor through this Service.
apiVersion: v1
kind: Service
metadata: {{ merge (dict "name" (include "gpujob.executorService" .)) (include "gpujob.metadata" . | fromYaml) | toJson }}
spec:
  type: NodePort
  selector: {{- include "gpujob.selector" . | nindent 4 }}
  # A controller can lead, and launch tasks, before its first readiness probe.
  publishNotReadyAddresses: true
  {{- if include "gpujob.advertisesNodePort" . }}
  # The leader advertises its own node. During an upgrade, a replica on another node may have another executor.
  externalTrafficPolicy: Local
  {{- end }}
  ports:
    - name: executor
      port: {{ int .Values.executorService.port }}
      targetPort: executor
      {{- with .Values.executorService.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
{{- end }}
