#!/bin/sh
# Runs a command once this pod's Ray has started, and again whenever it fails.
# Status 2 is wrong usage, and would only come again.
until [ -e "${TMPDIR:-/tmp}/ray/ray_current_cluster" ]; do sleep 1; done
while true; do
    "$@"
    status=$?
    case $status in 0 | 2) exit $status ;; esac
    echo "$1 ended with status $status, and starts again." >&2
    sleep "${RESTART_SECONDS:-5}"
done
