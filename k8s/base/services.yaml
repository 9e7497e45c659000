# A rollout adds `ray.io/cluster` to both selectors. It is left out here, so that applying them again keeps it.

# One address, which balances connections: for REST, and for many gRPC clients.
apiVersion: v1
kind: Service
metadata:
  name: dinfer
spec:
  selector: {ray.io/group: gateway}
  ports:
    - {name: rest, port: 8000, targetPort: rest, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
# Every gateway's address, so that one gRPC client can balance its requests, and Prometheus finds them all.
apiVersion: v1
kind: Service
metadata:
  name: dinfer-gateways
spec:
  clusterIP: None
  selector: {ray.io/group: gateway}
  ports:
    - {name: rest, port: 8000, targetPort: rest, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: metrics, port: 8002, targetPort: dinfer-metrics, appProtocol: http}
