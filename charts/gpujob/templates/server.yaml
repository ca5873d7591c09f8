{{- define "gpujob.serverRules" -}}
- {apiGroups: [gpujob.dev], resources: [gpujobs], verbs: [get, list, create, patch, delete]}
- {apiGroups: [gpujob.dev], resources: [gpucronjobs, gpuservices, gpuquotas], verbs: [list]}
{{- end }}
{{- define "gpujob.serverClusterRules" -}}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{ include "gpujob.namespaceRule" . }}
{{- if not .Values.server.tlsSecret }}
- {apiGroups: [apiregistration.k8s.io], resources: [apiservices], resourceNames: [v1.subresources.gpujob.dev], verbs: [get, patch]}
{{- end }}
{{- end }}
{{- $server := .Values.server }}
{{- if $server.enabled }}
{{- $name := printf "%s-server" (include "gpujob.name" .) }}
{{- $unique := printf "%s:server" (include "gpujob.uniqueName" .) }}
{{- $selector := dict "app.kubernetes.io/name" "gpujob-server" "app.kubernetes.io/instance" .Release.Name }}
{{- $labels := merge (dict) $selector (include "gpujob.labels" . | fromYaml) }}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels }}
{{- $port := int $server.port }}
{{- $issuedSecret := "" }}
{{- $caBundle := b64enc $server.caBundle }}
{{- /* Such as cert-manager.io/inject-ca-from, or OpenShift's service.beta.openshift.io/inject-cabundle. */}}
{{- $isInjected := $server.apiServiceAnnotations | default dict | keys | join " " | regexMatch "/inject-" }}
{{- if not $server.tlsSecret }}
{{- if or $caBundle $isInjected }}
{{- fail "server.caBundle and an annotation that injects one are for a certificate of your own; set server.tlsSecret too" }}
{{- end }}
{{- $issuedSecret = printf "%s-certificate" $name }}
# The server fills this in, and sets the APIService's caBundle.
apiVersion: v1
kind: Secret
metadata: {{ merge (dict "name" $issuedSecret) $metadata | toJson }}
{{- else if not (or $caBundle $isInjected) }}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace $server.tlsSecret).data | default dict }}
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
{{- $store := .Values.store }}
{{- $flags := dict
  "address" (printf "%s:%d" $server.host $port)
  "tls-cert-file" "/etc/gpujob/tls/tls.crt"
  "tls-key-file" "/etc/gpujob/tls/tls.key"
  "tls-secret" $issuedSecret
  "max-upload" $store.maxUpload
  "retention-days" (int $store.retentionDays) }}
{{- $secrets := dict "tls" $server.tlsSecret }}
{{- $otherPorts := list }}
{{- $proxy := .Values.imageProxy }}
{{- if $proxy.address }}
{{- $flags = merge $flags (dict
  "registry-address" (printf "%s:%d" $server.host (int $proxy.port))
  "allow-registry" (join "," $proxy.allowRegistries)
  "registry-cert-file" "/etc/gpujob/images-tls/tls.crt"
  "registry-key-file" "/etc/gpujob/images-tls/tls.key"
  "registry-ca-file" (and $proxy.caSecret "/etc/gpujob/images-ca/ca.crt")
  "registry-platform" $proxy.platform) }}
{{- $secrets = merge $secrets (dict "images-tls" $proxy.tlsSecret "images-ca" $proxy.caSecret) }}
{{- $otherPorts = list (dict "name" "images" "containerPort" (int $proxy.port)) }}
{{- end }}
{{ include "gpujob.deployment" (dict
  "root" .
  "metadata" $metadata
  "replicas" $server.replicas
  "command" "server"
  "account" $name
  "selector" $selector
  "flags" $flags
  "secrets" $secrets
  "otherPorts" $otherPorts
  "writable" (and $issuedSecret "tls")
  "resources" $server.resources
  "port" (dict "name" "https" "containerPort" $port)
  "scheme" "HTTPS") }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{ merge (include "gpujob.accountMetadata" . | fromJson) $metadata | toJson }}
{{- with $issuedSecret }}
{{ include "gpujob.grant" (dict "root" $ "account" $name "name" . "namespace" $.Release.Namespace "rules" (printf "- {apiGroups: [\"\"], resources: [secrets], resourceNames: [%q], verbs: [get, update]}" .)) }}
{{- end }}
{{ include "gpujob.grant" (dict "root" . "account" $name "name" $unique "rules" (include "gpujob.serverClusterRules" .)) }}
{{ include "gpujob.grant" (dict "root" . "account" $name "name" $unique "namespace" "kube-system" "rules" "- {apiGroups: [\"\"], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get]}") }}
{{- range .Values.watchNamespaces | uniq | default (list "") }}
{{ include "gpujob.grant" (dict "root" $ "account" $name "name" (printf "%s:jobs" $unique) "namespace" . "rules" (include "gpujob.serverRules" $)) }}
{{- end }}
{{- end }}
