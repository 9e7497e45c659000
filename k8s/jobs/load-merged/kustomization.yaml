# The load test, with its reports merged inside the cluster. That needs a volume that several nodes can mount.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../load
  - reports.yaml
  - merge.yaml
components:
  - ../client
  - ../../settings
patches:
  - target: {kind: Job}
    path: mount.yaml
  - target: {kind: Job, name: dinfer-load}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --out=/reports/shard-$(JOB_COMPLETION_INDEX).json
