apiVersion: v2
name: gpujob
description: A Kubernetes controller that runs ordered GPU steps on Apache Mesos
type: application
version: 0.1.0
appVersion: 0.1.0
# The suffix admits the versions that hosted clusters report, such as v1.29.4-gke.1.
kubeVersion: ">=1.29.0-0"
annotations:
  licenses: Apache-2.0
