# For Prometheus's own configuration. Give its pod the key `token` of the Secret dinfer-tokens as this file.
scrape_configs:
  - job_name: dinfer
    authorization:
      credentials_file: /etc/prometheus/secrets/dinfer-tokens/token
    dns_sd_configs:
      - names: [dinfer-gateways.dinfer.svc.cluster.local]
        type: A
        port: 8002
