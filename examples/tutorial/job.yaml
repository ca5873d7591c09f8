# The job of docs/tutorial.md. Its last step has a fault for the reader to mend.
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: fit}
spec:
  workspace: {size: 1Gi}
  steps:
    - {name: prepare, command: [python3, prepare.py]}
    - {name: train, command: [python3, train.py], resources: {gpu: 1}, artifacts: {model: model.json}}
    - {name: report, command: [python3, report.py], artifacts: {results: results}}
