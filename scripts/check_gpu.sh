#!/usr/bin/env bash
# Runs the CUDA tests and the GPU benchmarks, offline, and prints the table for docs/speed.md.
# Each half is cut off in time for the whole to end within eight minutes.
# PYTHON names the interpreter, and arguments go to scripts/benchmarks/gpu.py.
set -uo pipefail
cd "$(dirname "$0")/.."

[ -n "${PYTHON:-}" ] || PYTHON=$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)
export HF_HUB_OFFLINE=1 PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}

if ! $PYTHON -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "torch sees no CUDA device. Run this on a machine with a GPU." >&2
    exit 1
fi

# A file that needs a test tool which is not installed fails alone, and the others still run.
files=$(grep -lE 'cuda|device[,)]' tests/test_*.py)
timeout 170 $PYTHON -m pytest -q -k cuda --tb=short --continue-on-collection-errors $files
tests=$?
timeout 290 $PYTHON -m scripts.benchmarks.gpu "$@"
benchmarks=$?

echo "Exit status of the tests: $tests. Of the benchmarks: $benchmarks. 124 means out of time."
[ $tests -eq 0 ] && [ $benchmarks -eq 0 ]
