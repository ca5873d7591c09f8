{{- $proxy := .Values.imageProxy }}
{{- if $proxy.address }}
{{- if not (and .Values.server.enabled $proxy.tlsSecret $proxy.allowRegistries) }}
{{- fail "imageProxy.address needs server.enabled, imageProxy.tlsSecret and imageProxy.allowRegistries" }}
{{- end }}
# Mesos agents and the controller reach the server's image proxy through this Service.
apiVersion: v1
kind: Service
metadata: {{ merge (dict "name" (printf "%s-images" (include "gpujob.name" .))) (include "gpujob.metadata" . | fromYaml) | toJson }}
spec:
  type: {{ $proxy.serviceType }}
  selector: {app.kubernetes.io/name: gpujob-server, app.kubernetes.io/instance: {{ quote .Release.Name }}}
  ports:
    - name: images
      port: {{ int $proxy.port }}
      targetPort: images
      {{- with $proxy.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
{{- end }}
