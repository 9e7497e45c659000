# Nothing else may enter the namespace. Workers listen on any port, so Ray's pods are open to each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dinfer-closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dinfer-ray
spec:
  podSelector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8002}, {port: 8080}] # dinfer's metrics, and Ray's
---
# The head's group also has the Job with which KubeRay clears a deleted cluster's state.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dinfer-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: dinfer-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/group: headgroup}
      ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dinfer-clients
spec:
  podSelector:
    matchLabels: {ray.io/group: gateway}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dinfer-client: "true"}
        - namespaceSelector:
            matchLabels: {dinfer-client: "true"}
      ports: [{port: 8000}, {port: 8001}]
