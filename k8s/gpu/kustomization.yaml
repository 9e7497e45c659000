# The base, with a group for the cuda backend.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
components:
  - cuda
  - ../settings # last, so that it names the new group's image too
