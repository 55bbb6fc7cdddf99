#!/usr/bin/env bash
# Sets up .venv with the test tools, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable ".[dev]"
.venv/bin/python -m pytest "$@"
