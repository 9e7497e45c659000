#!/usr/bin/env bash
# Installs kube-apiserver, etcd, kubectl and kustomize in .venv/kubernetes/bin, for the tests of k8s/.
# It needs Linux and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=$PWD/.venv/kubernetes
[ "$folder/bin" -nt "scripts/$(basename "$0")" ] && exit

# The programs are static. So they need no other package, and only they are kept.
rm -rf "$folder"
trap 'rm -rf "$folder/scratch"' EXIT
CONDA_PKGS_DIRS=$folder/scratch/packages micromamba create --yes --quiet --no-deps \
    --root-prefix "$folder/scratch" --prefix "$folder/scratch/all" --override-channels --channel conda-forge \
    kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4 kustomize=5.8

mkdir "$folder/scratch/bin"
mv "$folder"/scratch/all/bin/{kube-apiserver,etcd,kubectl,kustomize} "$folder/scratch/bin"
mv "$folder/scratch/bin" "$folder/bin"
