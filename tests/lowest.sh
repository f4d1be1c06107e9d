#!/usr/bin/env bash
# Runs the quick tests with the lowest version of each dependency that pyproject.toml allows. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=.venv-lowest

"${PYTHON:-python3}" -m venv --without-pip "$environment"
grep -oE '"[a-z][a-z0-9-]*>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > "$environment/lowest.txt"
.venv/bin/uv pip install --quiet --python "$environment" --constraint "$environment/lowest.txt" \
    --editable ".[dev,c,corruptions,hf,lightning,ray]"
"$environment/bin/pytest" --numprocesses 2 --dist worksteal "$@"
