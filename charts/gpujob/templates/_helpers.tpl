{{- define "gpujob.name" -}}
{{ ternary .Release.Name (printf "%s-gpujob" .Release.Name) (contains "gpujob" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside the release's namespace, where releases of one name could meet. */}}
{{- define "gpujob.uniqueName" -}}
{{ include "gpujob.name" . }}:{{ .Release.Namespace }}
{{- end }}

{{- define "gpujob.selector" -}}
app.kubernetes.io/name: gpujob
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpujob.labels" -}}
{{ include "gpujob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpujob.metadata" -}}
name: {{ include "gpujob.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "gpujob.labels" . | nindent 2 }}
{{- end }}

{{/* A role and its binding. Takes root, name, rules, and a namespace unless it is for the whole cluster. */}}
{{- define "gpujob.grant" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- $metadata := dict "name" .name "labels" (include "gpujob.labels" .root | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote .name }}}
subjects: [{kind: ServiceAccount, name: {{ include "gpujob.name" .root }}, namespace: {{ quote .root.Release.Namespace }}}]
{{- end }}
