apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dinfer-cuda
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {ray.io/cluster: dinfer, ray.io/group: cuda}
