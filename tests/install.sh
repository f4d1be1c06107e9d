#!/usr/bin/env bash
# In a new environment outside the checkout: installs a wheel and runs the demo, then installs from a git URL instead.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# These read the files that the package holds besides its code.
uses_its_files() {
    env/bin/prunelab study list | grep intrusion
    env/bin/prunelab train mlp:8 --data digits --steps 50 --out "$1" --quiet --json > /dev/null
    env/bin/prunelab export "$1" --format c --out "$1-c"
    env/bin/prunelab report "$1"
    test -s "$1/report.html"
}

"${PYTHON:-python3}" -m venv env
env/bin/pip wheel --quiet --no-deps "$root"
# uv links what the wheel depends on from its cache, where pip would unpack gigabytes again.
"$root/.venv/bin/uv" pip install --quiet --python env/bin/python --constraint "$root/constraints.txt" ./prunelab-*.whl
env/bin/pip uninstall --quiet --yes prunelab
env/bin/pip install --quiet ./prunelab-*.whl
env/bin/prunelab demo
test -s prunelab-demo/report.html
uses_its_files from-wheel

# A repository of the working tree, so that what is not committed yet is tested too.
git init --quiet --bare repository
git --git-dir repository --work-tree "$root" add --all
git --git-dir repository --work-tree "$root" -c user.name=test -c user.email= commit --quiet --message test
env/bin/pip uninstall --quiet --yes prunelab
env/bin/pip install --quiet "git+file://$scratch/repository"
uses_its_files from-git
