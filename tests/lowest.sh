#!/usr/bin/env bash
# Runs the tests with the lowest version of each dependency that pyproject.toml allows. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=.venv-lowest

"${PYTHON:-python3}" -m venv "$environment"
grep -oE '"[a-z][a-z0-9-]*>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > "$environment/lowest.txt"
"$environment/bin/pip" install --quiet --constraint "$environment/lowest.txt" --editable ".[dev,c,corruptions,hf,lightning,ray]"
PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 "$environment/bin/pytest" --numprocesses 2 --dist worksteal "$@"
