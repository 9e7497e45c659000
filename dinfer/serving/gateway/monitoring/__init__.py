"""What a gateway tells of its requests: metrics, the log and traces."""
