{{- if .Values.leaseFlowSchema }}
# Gives the Lease the priority that Kubernetes' own controllers have for theirs, so that it does not queue behind writes.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ include "gpujob.uniqueName" . | replace ":" "." }}.lease
  labels: {{- include "gpujob.labels" . | nindent 4 }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {namespace: {{ quote .Release.Namespace }}, name: {{ include "gpujob.name" . | quote }}}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update], namespaces: [{{ quote .Release.Namespace }}]}
{{- end }}
