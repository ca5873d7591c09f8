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

{{- define "gpujob.executorService" -}}
{{ include "gpujob.name" . }}-executor
{{- end }}

{{/* Not empty if the controller finds the address for agents by itself, from its node and its Service. */}}
{{- define "gpujob.advertisesNodePort" -}}
{{ if not (or .Values.executorPath .Values.advertiseAddress) }}true{{ end }}
{{- end }}

{{- define "gpujob.accountMetadata" -}}
{{ dict "annotations" .Values.serviceAccount.annotations | toJson }}
{{- end }}

{{/* A role and its binding. Takes root, name, rules, a namespace unless it is for the whole cluster, and an account unless
it is for the controller. */}}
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
subjects: [{kind: ServiceAccount, name: {{ .account | default (include "gpujob.name" .root) }}, namespace: {{ quote .root.Release.Namespace }}}]
{{- end }}

{{/* Lets a program see whether a namespace exists, and since when. An empty list of names stands for all. */}}
{{- define "gpujob.namespaceRule" -}}
- {apiGroups: [""], resources: [namespaces], resourceNames: {{ .Values.watchNamespaces | default list | toJson }}, verbs: [get]}
{{- end }}

{{/* The flags that the controller and the server share. */}}
{{- define "gpujob.sharedFlags" }}
{{- $mesos := .Values.mesos }}
{{- $store := .Values.store }}
{{- if and $mesos.basicAuthSecret $mesos.authorizationSecret }}
{{- fail "set either mesos.basicAuthSecret or mesos.authorizationSecret, not both" }}
{{- end }}
{{- if and (hasPrefix "s3:" $store.url) (not $store.credentialsSecret) (not $store.cloudCredentials) }}
{{- fail "an s3:// store.url needs store.credentialsSecret, or else store.cloudCredentials" }}
{{- end }}
{{- toJson (dict
  "mesos-master" (required "mesos.master is required: the address of the Mesos masters, as in --set mesos.master=mesos.example.org:5050" $mesos.master)
  "mesos-username-file" (and $mesos.basicAuthSecret "/etc/gpujob/basic/username")
  "mesos-password-file" (and $mesos.basicAuthSecret "/etc/gpujob/basic/password")
  "mesos-authorization-file" (and $mesos.authorizationSecret "/etc/gpujob/master/authorization")
  "agent-authorization-file" (and $mesos.agentAuthorizationSecret "/etc/gpujob/agent/authorization")
  "mesos-ca-file" (and $mesos.caSecret "/etc/gpujob/ca/ca.crt")
  "framework-name" $mesos.frameworkName
  "store" $store.url
  "store-endpoint" (and $store.url $store.endpoint)
  "store-region" (and $store.url $store.region)
  "store-ca-file" (and $store.url $store.caSecret "/etc/gpujob/store-ca/ca.crt")
  "store-cloud-credentials" (and $store.url $store.cloudCredentials | default "")
  "store-quota" (and $store.url $store.quota)
  "log-level" .Values.log.level
  "log-format" .Values.log.format) }}
{{- end }}

{{/* The Deployment of either program, and its PodDisruptionBudget. Takes metadata, replicas, and what gpujob.pod takes. */}}
{{- define "gpujob.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{ toJson .metadata }}
spec:
  replicas: {{ .replicas }}
  selector:
    matchLabels: {{ toJson .selector }}
  template:
    metadata:
      labels: {{ toJson .metadata.labels }}
      annotations: {{ toJson .root.Values.podAnnotations }}
    spec: {{- include "gpujob.pod" . | nindent 6 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{ toJson .metadata }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ toJson .selector }}
{{- end }}

{{/* A pod of either program. Takes root, command, account, selector, flags, secrets, resources, port, the probes' scheme, and
perhaps otherPorts, env and the name of a writable folder. */}}
{{- define "gpujob.pod" }}
{{- $values := .root.Values }}
{{- $mesos := $values.mesos }}
{{- $store := $values.store }}
{{- $flags := include "gpujob.sharedFlags" .root | fromJson }}
{{- range $flag, $value := .flags }}{{ $_ := set $flags $flag $value }}{{ end }}
{{- $secrets := merge (dict "basic" $mesos.basicAuthSecret "master" $mesos.authorizationSecret "agent" $mesos.agentAuthorizationSecret "ca" $mesos.caSecret "store-ca" $store.caSecret) .secrets }}
{{- $folder := "" }}
{{- if hasPrefix "file:" $store.url }}
{{- $folder = (urlParse $store.url).path }}
{{- if not $store.volume }}{{ fail "a file:// store.url needs store.volume, as in --set store.volume.persistentVolumeClaim.claimName=NAME" }}{{ end }}
{{- end -}}
serviceAccountName: {{ .account }}
# A Service named gpujob would otherwise set GPUJOB_* variables, which are flags.
enableServiceLinks: false
{{- $restricted := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
securityContext: {{ mergeOverwrite $restricted ($values.podSecurityContext | default dict) | toJson }}
containers:
  - name: {{ .command }}
    image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
    imagePullPolicy: {{ $values.image.pullPolicy }}
    args:
      - {{ .command }}
      {{- range $flag, $value := $flags }}
      {{- if and (not (kindIs "invalid" $value)) (toString $value) }}
      - {{ printf "--%s=%v" $flag $value | replace "$" "$$" | quote }}
      {{- end }}
      {{- end }}
    {{- with .env }}
    env: {{ toJson . }}
    {{- end }}
    {{- with $store.credentialsSecret }}
    envFrom:
      - secretRef: {name: {{ quote . }}}
    {{- end }}
    ports:
      - {{ toJson .port }}
      {{- range .otherPorts }}
      - {{ toJson . }}
      {{- end }}
    livenessProbe:
      httpGet: {path: /healthz, port: {{ .port.name }}, scheme: {{ .scheme }}}
      timeoutSeconds: 5
      failureThreshold: 6
    readinessProbe:
      httpGet: {path: /readyz, port: {{ .port.name }}, scheme: {{ .scheme }}}
      timeoutSeconds: 5
    resources: {{ toJson .resources }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      {{- range $name, $secret := $secrets }}{{ if $secret }}
      - {name: {{ $name }}, mountPath: /etc/gpujob/{{ $name }}, readOnly: true}
      {{- end }}{{ end }}
      {{- with .writable }}
      - {name: {{ . }}, mountPath: /etc/gpujob/{{ . }}}
      {{- end }}
      {{- with $folder }}
      - {name: store, mountPath: {{ quote . }}}
      {{- end }}
volumes:
  {{- range $name, $secret := $secrets }}{{ if $secret }}
  - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
  {{- end }}{{ end }}
  {{- with .writable }}
  - {name: {{ . }}, emptyDir: {medium: Memory}}
  {{- end }}
  {{- if $folder }}
  - {{ merge (dict "name" "store") $store.volume | toJson }}
  {{- end }}
imagePullSecrets:
  {{- range $values.image.pullSecrets }}
  - name: {{ quote . }}
  {{- end }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{ toJson .selector }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
affinity: {{ toJson $values.affinity }}
priorityClassName: {{ quote $values.priorityClassName }}
{{- end }}
