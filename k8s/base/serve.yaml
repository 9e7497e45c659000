# The coordinator. KubeRay runs this in every new head's pod, and then `ray start`. A RayJob would not do:
# its record outlives the head in Redis, and KubeRay does not submit a job that the head knows.
- op: add
  path: /spec/headGroupSpec/template/spec/containers/0/args
  value:
    - >-
      (sh /etc/dinfer/scripts/supervise.sh
      dinfer serve /models --watch --ray auto --deployment dinfer --host 0.0.0.0 --log-format json
      --allow-model-control --gateways 2 --resource gateway.gateway=1
      --replicas 2:32 --compute litert,onnxruntime,reference
      --resource litert.litert=1 --resource onnxruntime.onnxruntime=1 --resource reference.reference=1
      &)
