# What every other folder shares. Name your own images here.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: dinfer
images:
  - {name: dinfer, newName: dinfer, newTag: 0.2.0}
  - {name: dinfer-gpu, newName: dinfer-gpu, newTag: 0.2.0}
