apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - budget.yaml
patches:
  - path: group.yaml
    target: {kind: RayCluster}
  - path: serve.yaml
    target: {kind: RayCluster}
