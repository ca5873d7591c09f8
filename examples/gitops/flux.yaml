apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: experiments, namespace: flux-system}
spec:
  url: https://git.example.org/experiments.git
  ref: {branch: main}
  interval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: pipeline, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: experiments}
  path: ./job
  targetNamespace: default
  interval: 10m
  # Removing the job from Git deletes it, and its workspace with it.
  prune: true
  # There is no `wait`, since Flux applies no later commit while it waits for a job to end.
