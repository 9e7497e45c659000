# Ray's head keeps its state here, so that a new head takes over the running pods.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dinfer-redis
spec:
  strategy: {type: Recreate} # two must not write to the volume
  selector:
    matchLabels: &labels {app.kubernetes.io/name: dinfer-redis}
  template:
    metadata:
      labels: *labels
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2-alpine
          command: [redis-server]
          # Ray takes a write that has been answered to be safe.
          args: [--dir, /data, --appendonly, "yes", --appendfsync, always, --requirepass, $(REDIS_PASSWORD)]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: dinfer-tokens, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: dinfer-redis}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dinfer-redis
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: dinfer-redis
spec:
  selector: {app.kubernetes.io/name: dinfer-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
