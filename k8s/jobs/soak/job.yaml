# A steady load for hours, in which to restart pods and change models.
apiVersion: batch/v1
kind: Job
metadata:
  name: dinfer-soak
spec:
  activeDeadlineSeconds: 18000
  template:
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      containers:
        - name: dinfer
          command: [dinfer, loadtest]
          args:
            - $(MODEL)
            - --url=$(URL)
            - --rate=$(RATE)
            - --poisson
            - --warmup=$(WARMUP)
            - --duration=$(DURATION)
            - --max-error-rate=0.0001
            - --max-p99-ms=$(MAX_P99_MS)
          env:
            - {name: RATE, value: "50"}
            - {name: WARMUP, value: "30"}
            - {name: DURATION, value: "14400"}
            - {name: MAX_P99_MS, value: "1000"}
