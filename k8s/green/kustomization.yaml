# The same release under other names, so that it runs beside the blue one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../blue
nameSuffix: -green
configurations:
  - references.yaml
