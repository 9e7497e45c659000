# The coordinator. Its entrypoint runs on the head, and the submitter's pod only shows its log.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: dinfer-serve
spec:
  clusterSelector: {ray.io/cluster: dinfer}
  entrypoint: >-
    sh /etc/dinfer/scripts/supervise.sh
    dinfer serve /models --watch --ray auto --deployment dinfer --host 0.0.0.0 --log-format json
    --allow-model-control --gateways 2 --resource gateway.gateway=1
    --replicas 2:32 --compute litert,onnxruntime,reference
    --resource litert.litert=1 --resource onnxruntime.onnxruntime=1 --resource reference.reference=1
  # A submitter that starts again submits the job if the head does not know it, as a new head does not.
  submitterConfig: {backoffLimit: 1000}
  submitterPodTemplate:
    metadata:
      labels: {app.kubernetes.io/component: submitter}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: dinfer
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
