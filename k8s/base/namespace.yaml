apiVersion: v1
kind: Namespace
metadata:
  name: dinfer
  labels:
    pod-security.kubernetes.io/enforce: restricted
