# `kubectl delete -k` removes it with the Jobs, so no run meets the reports of the one before.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dinfer-reports
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
