#!/usr/bin/env bash
# Installs Triton's load tool as .venv/perf_analyzer/run, for the tests and benchmarks.
# It needs Linux on x86-64 and Debian's libb64-0d, and no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=.venv/perf_analyzer
[ "$folder/run" -nt "scripts/$(basename "$0")" ] && exit

# This tritonclient has the program in its wheel, and builds after it need glibc 2.38.
rm -rf "$folder"
.venv/bin/python -m pip install --quiet --no-deps --only-binary :all: --target "$folder" \
    tritonclient==2.51.0 nvidia-cuda-runtime-cu12==12.9.79

cat >"$folder/draft" <<'END'
#!/bin/sh
here=$(dirname "$0")
LD_LIBRARY_PATH="$here/nvidia/cuda_runtime/lib" exec "$here/bin/perf_analyzer" "$@"
END
chmod +x "$folder/draft"
"$folder/draft" --version >/dev/null
mv "$folder/draft" "$folder/run"
