# One image for Ray's pods and for the Jobs. From the repository's root:
#   docker build -f workers/Dockerfile -t dinfer:0.2.0 .
#   docker build -f workers/Dockerfile -t dinfer-gpu:0.2.0 --target gpu .
FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /src

FROM rust:1.95-slim AS toolchain

# The compilers stay in this stage. It has the image's own base, so the core is linked to the same glibc.
FROM base AS core
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=toolchain /usr/local/rustup /usr/local/rustup
COPY --from=toolchain /usr/local/cargo /usr/local/cargo
COPY scripts/build_core.py scripts/build_hook.py scripts/
COPY protos protos
COPY core core
# In a layer of its own, so that a change to the Python compiles nothing.
RUN mkdir dinfer && python scripts/build_core.py
COPY pyproject.toml README.md ./
COPY dinfer dinfer
COPY workers/dinfer_workers workers/dinfer_workers
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM base AS common
ARG EXTRAS=otel
COPY requirements.txt ./
COPY --from=core /wheel ./
# Ray's jobs and KubeRay's probes need ray[default]. As constraints, the pins bring no development tool.
RUN pip install --constraint requirements.txt "$(echo ./dinfer-*.whl)[$EXTRAS]" "ray[default]"
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp dinfer
# The pods' root file system is read-only, and /tmp is a volume.
ENV HOME=/tmp PYTHONUNBUFFERED=1
CMD ["dinfer", "--help"]

FROM common AS gpu
# Both builds of onnxruntime install the same module, and the one that is written last wins.
RUN pip install --constraint requirements.txt \
    "onnxruntime-gpu[cuda,cudnn]==$(sed -n 's/^onnxruntime==//p' requirements.txt)"
WORKDIR /tmp
USER 10001:10001

# Last, so that it is the default.
FROM common AS cpu
WORKDIR /tmp
USER 10001:10001
