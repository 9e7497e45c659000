# Each shard sends RATE requests a second, and prints its report for `dinfer loadtest --merge -`.
apiVersion: batch/v1
kind: Job
metadata:
  name: dinfer-load
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4 # all at once, or their loads would not add up
  activeDeadlineSeconds: 1800
  template:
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
            - --json
          env:
            - {name: RATE, value: "50"}
            - {name: WARMUP, value: "10"}
            - {name: DURATION, value: "120"}
