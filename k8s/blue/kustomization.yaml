# One release: the base's RayCluster with its budgets, scripts and models, and nothing that releases share.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base # or ../gpu
patches:
  - target: {kind: Namespace|Secret|Service|NetworkPolicy}
    patch: &delete "{$patch: delete, kind: Any, metadata: {name: any}}"
  - target: {kind: Deployment|PersistentVolumeClaim, name: dinfer-redis}
    patch: *delete
