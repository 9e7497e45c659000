# Waits for every shard's report, and judges them together.
apiVersion: batch/v1
kind: Job
metadata:
  name: dinfer-merge
spec:
  activeDeadlineSeconds: 1900
  template:
    spec:
      containers:
        - name: dinfer
          command: [dinfer, loadtest]
          args:
            - --merge=/reports
            - --shards=4 # the load Job's completions
            - --wait=$(WAIT)
            - --html=/reports/report.html
            - --max-error-rate=0.001
            - --max-p99-ms=$(MAX_P99_MS)
          env:
            - {name: WAIT, value: "1800"}
            - {name: MAX_P99_MS, value: "1000"}
