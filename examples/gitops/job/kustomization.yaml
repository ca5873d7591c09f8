# Each ConfigMap's name ends in a hash of its script. Editing one changes that step, and the job runs again from there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
configurations: [references.yaml]
configMapGenerator:
  - {name: prepare, files: [prepare.sh]}
  - {name: train, files: [train.sh]}
  - {name: report, files: [report.sh]}
