#!/bin/sh
# Runs a command again when it fails, which KubeRay does not do for a job on an existing cluster.
# Status 2 is wrong usage, and would only come again.
while true; do
    "$@"
    status=$?
    case $status in 0 | 2) exit $status ;; esac
    echo "$1 ended with status $status, and starts again." >&2
    sleep "${RESTART_SECONDS:-5}"
done
