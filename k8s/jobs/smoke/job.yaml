# Waits for the model, shows the status, and then requires every request to succeed.
apiVersion: batch/v1
kind: Job
metadata:
  name: dinfer-smoke
spec:
  activeDeadlineSeconds: 900
  template:
    spec:
      containers:
        - name: dinfer
          command: [sh, -ec]
          args:
            - |
              ready=http://dinfer:8000/v2/models/$MODEL/ready
              echo "Waiting for $ready"
              until python -c "import urllib.request as r; r.urlopen('$ready', timeout=5)" 2>/dev/null
              do sleep 1; done
              dinfer status -u "$URL"
              exec dinfer loadtest "$MODEL" -u "$URL" --concurrency 4 --warmup 0 --duration "$DURATION" \
                --max-error-rate 0
          env:
            - {name: DURATION, value: "10"}
