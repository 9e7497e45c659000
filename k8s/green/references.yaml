# The places that name a renamed object, and that kustomize does not know of by itself.
nameReference:
  - kind: RayCluster
    fieldSpecs:
      - {kind: PodDisruptionBudget, path: spec/selector/matchLabels/ray.io\/cluster}
  - kind: PersistentVolumeClaim
    fieldSpecs:
      - {kind: RayCluster, path: spec/headGroupSpec/template/spec/volumes/persistentVolumeClaim/claimName}
  - kind: ConfigMap
    fieldSpecs:
      - {kind: RayCluster, path: spec/headGroupSpec/template/spec/volumes/configMap/name}
