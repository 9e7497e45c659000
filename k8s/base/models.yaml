# Only the head mounts it. Workers get their weights from the coordinator there.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dinfer-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
