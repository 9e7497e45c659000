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
    matchLabels: {ray.io/cluster: dinfer}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: dinfer}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8002}, {port: 8080}] # dinfer's metrics, and Ray's
---
# Whoever reaches the dashboard with Ray's token can run any command.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dinfer-dashboard
spec:
  podSelector:
    matchLabels: {ray.io/cluster: dinfer, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: submitter}
        - namespaceSelector: {} # narrow this to the operator's own
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dinfer-clients
spec:
  podSelector:
    matchLabels: {ray.io/cluster: dinfer, ray.io/group: gateway}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dinfer-client: "true"}
        - namespaceSelector:
            matchLabels: {dinfer-client: "true"}
      ports: [{port: 8000}, {port: 8001}]
