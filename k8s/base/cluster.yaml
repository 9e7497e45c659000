# KubeRay writes each `ray start`, and adds Ray's token and a liveness probe to every pod, and a readiness probe
# to those that have none. There are no CPU limits, since throttling shows in the slowest requests.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: dinfer
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  gcsFaultToleranceOptions:
    redisAddress: dinfer-redis:6379
    redisPassword:
      valueFrom:
        secretKeyRef: {name: dinfer-tokens, key: redis-password}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    securityContext: &confined
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - &tmp-mount {name: tmp, mountPath: /tmp}

  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      # Tensors do not go through Ray's store, which would otherwise take most of /dev/shm.
      object-store-memory: &store "134217728"
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        enableServiceLinks: false
        securityContext: &user
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: dinfer
            securityContext: *confined
            env:
              - &no-reports {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - &not-nice {name: RAY_worker_niceness, value: "0"}
              # Ray would keep an idle process for each core.
              - &no-spares {name: RAY_enable_worker_prestart, value: "0"}
              - &none-for-jobs {name: RAY_prestart_worker_first_driver, value: "0"}
              # The coordinator of serve.yaml runs here, and hands the tokens to its gateways.
              - name: DINFER_TOKEN
                valueFrom:
                  secretKeyRef: {name: dinfer-tokens, key: token}
              - name: DINFER_CONTROL_TOKEN
                valueFrom:
                  secretKeyRef: {name: dinfer-tokens, key: control-token}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
            volumeMounts:
              - *tmp-mount
              - &shm-mount {name: shm, mountPath: /dev/shm}
              - &tls-mount {name: tls, mountPath: /etc/dinfer/tls, readOnly: true}
              - {name: scripts, mountPath: /etc/dinfer/scripts, readOnly: true}
              - {name: models, mountPath: /models}
        volumes:
          - &tmp {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
          - &tls {name: tls, secret: {secretName: dinfer-tls, optional: true}}
          - {name: scripts, configMap: {name: dinfer-scripts}}
          - {name: models, persistentVolumeClaim: {claimName: dinfer-models}}

  workerGroupSpecs:
    - groupName: gateway
      # As many as --gateways in serve.yaml.
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      # KubeRay refuses `num-cpus` beside `resources`, and Ray's autoscaler knows CPU only in capitals.
      resources: {gateway: "1", CPU: "0"}
      rayStartParams: {object-store-memory: *store}
      template:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          terminationGracePeriodSeconds: &grace 140 # the hook, and then Ray's drain
          topologySpreadConstraints: &spread
            - topologyKey: kubernetes.io/hostname
              maxSkew: 1
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: {ray.io/node-type: worker}
              matchLabelKeys: [ray.io/cluster, ray.io/group]
          containers:
            - name: ray
              image: dinfer
              securityContext: *confined
              env: &node
                - *no-reports
                - *not-nice
                - *no-spares
                - *none-for-jobs
                # The pod ends after this long with no head. KubeRay's 10 minutes may not replace a lost node.
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "86400"}
                # On SIGTERM `ray start` drains its node for up to this long, while dinfer replaces what is there.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}
              ports:
                - {name: rest, containerPort: 8000}
                - {name: grpc, containerPort: 8001}
                - {name: dinfer-metrics, containerPort: 8002} # `metrics` is Ray's
              readinessProbe:
                httpGet: {path: /v2/health/ready, port: rest, scheme: HTTP}
                periodSeconds: 3
                timeoutSeconds: 5
                failureThreshold: 2
              lifecycle:
                preStop:
                  sleep: {seconds: 10} # until the Services have dropped this pod
              resources:
                requests: {cpu: "2", memory: 6Gi} # waiting requests may hold 2 GiB
                limits: {memory: 6Gi}
              volumeMounts: [*tmp-mount, *shm-mount, *tls-mount]
          volumes:
            - *tmp
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
            - *tls

    # A backend's resource counts the workers that fit in a pod: one for each core.
    # `reference` takes only the layers that an engine refuses, so it lodges with the engines.
    - groupName: litert
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      resources: {litert: "4", reference: "4"}
      rayStartParams: {object-store-memory: *store}
      template: &engine
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: *user
          terminationGracePeriodSeconds: *grace
          topologySpreadConstraints: *spread
          containers:
            - name: ray
              image: dinfer
              securityContext: *confined
              env: *node
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts: [*tmp-mount, *shm-mount, *tls-mount]
          volumes:
            - *tmp
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
            - *tls

    - groupName: onnxruntime
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      resources: {onnxruntime: "4", reference: "4"}
      rayStartParams: {object-store-memory: *store}
      template: *engine
