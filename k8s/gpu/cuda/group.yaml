# A copy of the onnxruntime group, with a GPU in each pod.
- {op: test, path: /spec/workerGroupSpecs/2/groupName, value: onnxruntime}
- {op: copy, from: /spec/workerGroupSpecs/2, path: /spec/workerGroupSpecs/3}
- {op: replace, path: /spec/workerGroupSpecs/3/groupName, value: cuda}
- {op: replace, path: /spec/workerGroupSpecs/3/maxReplicas, value: 4}
- {op: replace, path: /spec/workerGroupSpecs/3/resources, value: {cuda: "1"}}
- {op: replace, path: /spec/workerGroupSpecs/3/template/spec/containers/0/image, value: dinfer-gpu}
- op: replace
  path: /spec/workerGroupSpecs/3/template/spec/containers/0/resources
  value:
    requests: {cpu: "2", memory: 12Gi}
    limits: {memory: 12Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/workerGroupSpecs/3/template/spec/tolerations
  value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
