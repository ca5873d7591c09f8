# Tells kustomize where a job names ConfigMaps and Secrets, so that it adds their hashes there too.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: GpuJob, path: spec/steps/files/configMap}
      - {kind: GpuJob, path: spec/steps/envFrom/configMapRef/name}
      - {kind: GpuJob, path: spec/steps/env/valueFrom/configMapKeyRef/name}
      - {kind: GpuJob, path: spec/defaults/files/configMap}
      - {kind: GpuJob, path: spec/defaults/envFrom/configMapRef/name}
      - {kind: GpuJob, path: spec/defaults/env/valueFrom/configMapKeyRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/steps/files/configMap}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/steps/envFrom/configMapRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/steps/env/valueFrom/configMapKeyRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/defaults/files/configMap}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/defaults/envFrom/configMapRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/defaults/env/valueFrom/configMapKeyRef/name}
  - kind: Secret
    fieldSpecs:
      - {kind: GpuJob, path: spec/steps/envFrom/secretRef/name}
      - {kind: GpuJob, path: spec/steps/env/valueFrom/secretKeyRef/name}
      - {kind: GpuJob, path: spec/steps/imagePullSecret}
      - {kind: GpuJob, path: spec/defaults/envFrom/secretRef/name}
      - {kind: GpuJob, path: spec/defaults/env/valueFrom/secretKeyRef/name}
      - {kind: GpuJob, path: spec/defaults/imagePullSecret}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/steps/envFrom/secretRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/steps/env/valueFrom/secretKeyRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/steps/imagePullSecret}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/defaults/envFrom/secretRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/defaults/env/valueFrom/secretKeyRef/name}
      - {kind: GpuCronJob, path: spec/jobTemplate/spec/defaults/imagePullSecret}
