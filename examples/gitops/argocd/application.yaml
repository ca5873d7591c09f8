apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: pipeline, namespace: argocd}
spec:
  project: default
  source: {repoURL: "https://git.example.org/experiments.git", targetRevision: main, path: job}
  destination: {server: "https://kubernetes.default.svc", namespace: default}
  syncPolicy:
    # Removing the job from Git deletes it, and its workspace with it.
    automated: {prune: true, selfHeal: true}
