{{- $mesos := .Values.mesos }}
{{- if and $mesos.basicAuthSecret $mesos.authorizationSecret }}
{{- fail "set either mesos.basicAuthSecret or mesos.authorizationSecret, not both" }}
{{- end }}
{{- $flags := dict
  "mesos-master" (required "mesos.master is required: the address of the Mesos masters, as in --set mesos.master=mesos.example.org:5050" $mesos.master)
  "mesos-role" (join "," $mesos.roles)
  "mesos-principal" $mesos.principal
  "mesos-silence-seconds" (int $mesos.silenceSeconds)
  "mesos-username-file" (and $mesos.basicAuthSecret "/etc/gpujob/basic/username")
  "mesos-password-file" (and $mesos.basicAuthSecret "/etc/gpujob/basic/password")
  "mesos-authorization-file" (and $mesos.authorizationSecret "/etc/gpujob/master/authorization")
  "agent-authorization-file" (and $mesos.agentAuthorizationSecret "/etc/gpujob/agent/authorization")
  "mesos-ca-file" (and $mesos.caSecret "/etc/gpujob/ca/ca.crt")
  "framework-name" $mesos.frameworkName
  "namespace" .Release.Namespace
  "watch-namespace" (join "," .Values.watchNamespaces)
  "metrics-address" (printf "%s:%d" .Values.metrics.host (int .Values.metrics.port))
  "lease-duration-seconds" (int .Values.leaseDurationSeconds)
  "unreachable-grace-seconds" (int .Values.unreachableGraceSeconds)
  "infrastructure-retries" (int .Values.infrastructureRetries)
  "drain-after-seconds" (int .Values.drainAfterSeconds)
  "task-user" (join "," .Values.taskUsers)
  "allow-user" (join "," .Values.allowUsers)
  "allow-host-path" (join "," .Values.allowHostPaths)
  "log-tail" .Values.logTail
  "log-level" .Values.log.level
  "log-format" .Values.log.format }}
{{- $secrets := dict "basic" $mesos.basicAuthSecret "master" $mesos.authorizationSecret "agent" $mesos.agentAuthorizationSecret "ca" $mesos.caSecret }}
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
    spec:
      serviceAccountName: {{ include "gpujob.name" . }}
      # A Service named gpujob would otherwise set GPUJOB_* variables, which are flags.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            {{- range $flag, $value := $flags }}
            {{- if toString $value }}
            - {{ printf "--%s=%v" $flag $value | replace "$" "$$" | quote }}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- range $name, $secret := $secrets }}{{ if $secret }}
            - {name: {{ $name }}, mountPath: /etc/gpujob/{{ $name }}, readOnly: true}
            {{- end }}{{ end }}
      volumes:
        {{- range $name, $secret := $secrets }}{{ if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}}}
        {{- end }}{{ end }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gpujob.selector" . | nindent 14 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      priorityClassName: {{ quote .Values.priorityClassName }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpujob.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "gpujob.selector" . | nindent 6 }}
