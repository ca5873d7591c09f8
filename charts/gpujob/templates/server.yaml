{{- define "gpujob.serverRules" -}}
- {apiGroups: [gpujob.dev], resources: [gpujobs], verbs: [get, list, create, patch, delete]}
- {apiGroups: [gpujob.dev], resources: [gpucronjobs, gpuservices], verbs: [list]}
{{- end }}
{{- define "gpujob.serverClusterRules" -}}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{ include "gpujob.namespaceRule" . }}
{{- end }}
{{- $server := .Values.server | default dict }}
{{- if $server.enabled }}
{{- $name := printf "%s-server" (include "gpujob.name" .) }}
{{- $unique := printf "%s:server" (include "gpujob.uniqueName" .) }}
{{- $selector := dict "app.kubernetes.io/name" "gpujob-server" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (dict) $selector (include "gpujob.labels" . | fromYaml) }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels }}
{{- $port := int ($server.port | default 8443) }}
{{- $secretName := $server.tlsSecret | default (printf "%s-tls" $name) }}
{{- /* The certificate that is in the cluster is kept, so an upgrade does not cut the API server off from running pods. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $secretName).data | default dict }}
{{- $podAnnotations := merge (dict) .Values.podAnnotations }}
{{- if not $server.tlsSecret }}
{{- if not $tls }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $authority := genCA $name 3650 }}
{{- $certificate := genSignedCert $name nil (list $host) 3650 $authority }}
{{- $tls = dict "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) "ca.crt" (b64enc $authority.Cert) }}
{{- end }}
{{- $_ := set $podAnnotations "gpujob.dev/certificate" (get $tls "tls.crt" | sha256sum) }}
apiVersion: v1
kind: Secret
metadata: {{ merge (dict "name" $secretName) $metadata | toJson }}
type: kubernetes.io/tls
data: {{ toJson $tls }}
{{- end }}
{{- $caBundle := $server.caBundle | default "" | b64enc }}
{{- if not (or $caBundle $server.apiServiceAnnotations) }}
{{- $caBundle = get $tls "ca.crt" | required "server.tlsSecret has no ca.crt that can be read; set server.caBundle, or have one injected through server.apiServiceAnnotations" }}
{{- end }}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.subresources.gpujob.dev
  labels: {{ toJson $labels }}
  annotations: {{ $server.apiServiceAnnotations | default dict | toJson }}
spec:
  group: subresources.gpujob.dev
  version: v1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: {{ quote .Release.Namespace }}, name: {{ $name }}, port: {{ $port }}}
  {{- with $caBundle }}
  caBundle: {{ . }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{ toJson $metadata }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: https, port: {{ $port }}, targetPort: https}
---
{{- $store := .Values.store | default dict }}
{{- $flags := dict
  "address" (printf "%s:%d" ($server.host | default "0.0.0.0") $port)
  "tls-cert-file" "/etc/gpujob/tls/tls.crt"
  "tls-key-file" "/etc/gpujob/tls/tls.key"
  "max-upload" $store.maxUpload
  "retention-days" (int $store.retentionDays | default "") }}
{{- $pod := dict
  "root" .
  "command" "server"
  "account" $name
  "selector" $selector
  "flags" $flags
  "secrets" (dict "tls" $secretName)
  "resources" ($server.resources | default dict)
  "port" (dict "name" "https" "containerPort" $port)
  "scheme" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{ toJson $metadata }}
spec:
  replicas: {{ $server.replicas | default 2 }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ toJson $labels }}
      annotations: {{ toJson $podAnnotations }}
    spec: {{- include "gpujob.pod" $pod | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ toJson $metadata }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ toJson $selector }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ toJson $metadata }}
{{ include "gpujob.grant" (dict "root" . "account" $name "name" $unique "rules" (include "gpujob.serverClusterRules" .)) }}
{{ include "gpujob.grant" (dict "root" . "account" $name "name" $unique "namespace" "kube-system" "rules" "- {apiGroups: [\"\"], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get]}") }}
{{- range .Values.watchNamespaces | uniq | default (list "") }}
{{ include "gpujob.grant" (dict "root" $ "account" $name "name" (printf "%s:jobs" $unique) "namespace" . "rules" (include "gpujob.serverRules" $)) }}
{{- end }}
{{- end }}
