apiVersion: batch/v1
kind: Job
metadata:
  name: any
spec:
  backoffLimit: 0 # a second try would hide a failure
  template:
    metadata:
      labels: {dinfer-client: "true"}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dinfer
          image: dinfer
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - {name: MODEL, value: model}
            - {name: URL, value: "dinfer-gateways:8001"}
            - name: DINFER_TOKEN
              valueFrom:
                secretKeyRef: {name: dinfer-tokens, key: token}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
