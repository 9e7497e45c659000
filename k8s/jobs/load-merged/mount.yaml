apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: dinfer
          volumeMounts:
            - {name: reports, mountPath: /reports}
      volumes:
        - {name: reports, persistentVolumeClaim: {claimName: dinfer-reports}}
