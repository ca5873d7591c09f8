{{- define "gpujob.jobRules" -}}
- {apiGroups: [gpujob.dev], resources: [gpujobs], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [gpujob.dev], resources: [gpuquotas, gpucronjobs, gpuservices], verbs: [list, watch]}
- {apiGroups: [gpujob.dev], resources: [gpujobs/status, gpuquotas/status, gpucronjobs/status, gpuservices/status], verbs: [patch]}
- {apiGroups: [""], resources: [services], verbs: [get, create, patch, delete]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, create, delete]}
- {apiGroups: [""], resources: [secrets, configmaps], verbs: [get]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
{{- end }}
{{- define "gpujob.ownRules" -}}
{{- $name := .Values.mesos.frameworkName -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote $name }}], verbs: [get, update]}
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ printf "%s-framework" $name | quote }}, {{ printf "%s-history" $name | quote }}], verbs: [get, update]}
{{- if include "gpujob.advertisesNodePort" . }}
- {apiGroups: [""], resources: [services], resourceNames: [{{ include "gpujob.executorService" . | quote }}], verbs: [get]}
{{- end }}
{{- end }}
{{- $unique := include "gpujob.uniqueName" . }}
{{- $clusterRules := "- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], resourceNames: [gpujobs.gpujob.dev], verbs: [get]}" }}
{{- $clusterRules = printf "%s\n%s" $clusterRules (include "gpujob.namespaceRule" .) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ merge (include "gpujob.accountMetadata" . | fromJson) (include "gpujob.metadata" . | fromYaml) | toJson }}
{{ include "gpujob.grant" (dict "root" . "name" (include "gpujob.name" .) "namespace" .Release.Namespace "rules" (include "gpujob.ownRules" .)) }}
{{ include "gpujob.grant" (dict "root" . "name" (printf "%s:cluster" $unique) "rules" $clusterRules) }}
{{- range .Values.watchNamespaces | uniq | default (list "") }}
{{ include "gpujob.grant" (dict "root" $ "name" (printf "%s:jobs" $unique) "namespace" . "rules" (include "gpujob.jobRules" $)) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $unique }}:view
  labels:
    {{- include "gpujob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [gpujob.dev], resources: [gpujobs, gpucronjobs, gpuservices, gpuservices/scale, gpuquotas], verbs: [get, list, watch]}
  - {apiGroups: [subresources.gpujob.dev], resources: [gpujobs/log, gpujobs/results, gpujobs/usage, storage], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $unique }}:edit
  labels:
    {{- include "gpujob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [gpujob.dev], resources: [gpujobs, gpucronjobs, gpuservices], verbs: [create, update, patch, delete, deletecollection]}
  - {apiGroups: [gpujob.dev], resources: [gpuservices/scale], verbs: [update, patch]}
  - {apiGroups: [subresources.gpujob.dev], resources: [storage], verbs: [create]}
  - {apiGroups: [subresources.gpujob.dev], resources: [uploads], verbs: [create, update, get]}
  - {apiGroups: [subresources.gpujob.dev], resources: [gpujobs/exec, gpujobs/portforward, gpujobs/files], verbs: [create, get]}
