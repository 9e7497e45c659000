apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - models.yaml
  - cluster.yaml
  - redis.yaml
  - services.yaml
  - network.yaml
  - budgets.yaml
patches:
  - path: serve.yaml
    target: {kind: RayCluster}
components:
  - ../settings
secretGenerator:
  - name: dinfer-tokens
    envs: [tokens.env] # not in the repository, so that there is no default token: see docs/guides/kubernetes.md
configMapGenerator:
  - name: dinfer-scripts
    files: [supervise.sh]
generatorOptions:
  disableNameSuffixHash: true # kustomize would not rename them inside a RayCluster, or in the Jobs
