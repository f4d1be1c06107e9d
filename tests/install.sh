#!/usr/bin/env bash
# Installs a wheel, and then the last commit, each in a new environment outside the checkout, and runs the demo there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

try() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet --constraint "$root/constraints.txt" "$2"
    (
        cd "$1"
        bin/prunelab demo
        test -s prunelab-demo/report.html
        bin/prunelab study list | grep intrusion
        bin/prunelab train mlp:8 --data digits --steps 50 --out tiny --quiet --json > /dev/null
        bin/prunelab export tiny --format c --out c
    )
    rm -rf "$1"
}

"$root/.venv/bin/pip" wheel --quiet --no-deps "$root"
try from-wheel ./prunelab-*.whl
try from-git "git+file://$root"
