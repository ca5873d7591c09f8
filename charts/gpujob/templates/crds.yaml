{{- /* As templates, because Helm never upgrades a chart's crds folder. Deleting a CRD would delete every job. */}}
{{- if .Values.installCrds }}
{{ .Files.Get "files/crds.yaml" | replace "\nmetadata:\n" "\nmetadata:\n  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: \"Delete=false,Prune=false\"}\n" }}
{{- end }}
