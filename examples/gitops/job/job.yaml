# yaml-language-server: $schema=../../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: pipeline}
spec:
  workspace: {size: 1Gi}
  steps:
    - {name: prepare, files: [{configMap: prepare}], command: [./prepare.sh]}
    - {name: train, files: [{configMap: train}], command: [./train.sh], resources: {gpu: 1}}
    - {name: report, files: [{configMap: report}], command: [./report.sh]}
