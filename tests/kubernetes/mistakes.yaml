# For each of the operator's rules, a change to k8s/base that breaks it. A path starts at `spec`, at
# `metadata` or at a group's name. `env` is the head's, and null removes a field.
the name is too long: {metadata.name: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa}
the name is no DNS-1035 label: {metadata.name: 2nd}
an unknown upgradeStrategy: {upgradeStrategy.type: Rolling}
an upgradeStrategy in a cluster that another object made:
  {upgradeStrategy.type: Recreate, metadata.labels: {ray.io/originated-from-crd: RayJob}}
a group has no container: {litert.template.spec.containers: []}
two groups have one name: {litert.groupName: gateway}
historyServerOptions needs a feature gate: {historyServerOptions: {}}
networkPolicy needs a feature gate: {networkPolicy.mode: DenyAll}
tlsOptions needs a feature gate: {tlsOptions: {}}
"gateway: resources are in rayStartParams too": {gateway.rayStartParams.num-cpus: "0"}
"litert: resources are in rayStartParams too": {litert.rayStartParams.memory: "1"}
"head: resources are in rayStartParams too": {headgroup.resources.disk: "1"}
"head: labels are in rayStartParams": {headgroup.rayStartParams.labels: a=b}
"litert: a label's key is invalid": {litert.labels: {Example.com/zone: a}}
"litert: a label's value is invalid": {litert.labels: {example.com/zone: a b}}
"head: its pods restart under autoscaler v2": {headgroup.template.spec.restartPolicy: Always}
"gateway: its pods restart under autoscaler v2": {gateway.template.spec.restartPolicy: OnFailure}
"litert: it lacks a bound, with no autoscaler": {enableInTreeAutoscaling: false, litert.maxReplicas: null}
"litert: a bound is negative": {litert.minReplicas: -1}
"litert: minReplicas is over maxReplicas": {litert.minReplicas: 9}
"litert: it is suspended under the autoscaler": {litert.suspend: true}
"litert: idleTimeoutSeconds is negative": {litert.idleTimeoutSeconds: -1}
"litert: idleTimeoutSeconds needs autoscaler v2": {litert.idleTimeoutSeconds: 0, autoscalerOptions.version: v1}
"litert: priority needs autoscaler v2": {litert.priority: 1, autoscalerOptions.version: null}
"litert: priority needs Ray 2.56": {litert.priority: 1, rayVersion: 2.55.1}
autoscaler v2 is asked for, with no autoscaler:
  {enableInTreeAutoscaling: false, env: [{name: RAY_enable_autoscaler_v2, value: "1"}]}
the autoscaler's version is given twice: {env: [{name: RAY_enable_autoscaler_v2, value: "0"}]}
the autoscaler's idleTimeoutSeconds is negative: {autoscalerOptions.idleTimeoutSeconds: -1}
the autoscaler's command is the operator's: {autoscalerOptions.env: [{name: KUBERAY_GEN_AUTOSCALER_START_CMD}]}
Redis's user is outside the options: {env: [{name: REDIS_USERNAME}]}
Redis is named, with no fault tolerance: {gcsFaultToleranceOptions: null, env: [{name: RAY_REDIS_ADDRESS}]}
fault tolerance is annotated too: {metadata.annotations: {ray.io/ft-enabled: "true"}}
Redis's password is outside the options: {env: [{name: REDIS_PASSWORD}]}
Redis's address is outside the options: {env: [{name: RAY_REDIS_ADDRESS}]}
the storage namespace is outside the options: {metadata.annotations: {ray.io/external-storage-namespace: a}}
rocksdb needs a feature gate: {gcsFaultToleranceOptions.backend: rocksdb}
storage is only for rocksdb: {gcsFaultToleranceOptions.storage.size: 1Gi}
tokens need Ray 2.52: {rayVersion: nightly}
Kubernetes's tokens need Ray 2.55: {authOptions.enableK8sTokenAuth: true, rayVersion: 2.54.0}
Kubernetes's tokens need the mode `token`: {authOptions: {enableK8sTokenAuth: true}}
Kubernetes's tokens take no Secret: {authOptions.enableK8sTokenAuth: true, authOptions.secretName: ray}
