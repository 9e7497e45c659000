- op: replace
  path: /spec/headGroupSpec/template/spec/containers/0/args
  value:
    - >-
      (sh /etc/dinfer/scripts/supervise.sh
      dinfer serve /models --watch --ray auto --deployment dinfer --host 0.0.0.0 --log-format json
      --allow-model-control --gateways 2 --resource gateway.gateway=1
      --replicas 2:32 --compute cuda,litert,onnxruntime,reference --resource cuda.cuda=1
      --resource litert.litert=1 --resource onnxruntime.onnxruntime=1 --resource reference.reference=1
      &)
