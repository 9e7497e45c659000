# A RayCluster cannot be scaled as a Deployment can, so only a whole number in minAvailable works for its pods.
# The head and Redis have none, since requests go on without them.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dinfer-gateway
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {ray.io/cluster: dinfer, ray.io/group: gateway}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dinfer-litert
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {ray.io/cluster: dinfer, ray.io/group: litert}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: dinfer-onnxruntime
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {ray.io/cluster: dinfer, ray.io/group: onnxruntime}
