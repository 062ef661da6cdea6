#!/usr/bin/env bash
# Puts SeaweedFS, the S3 server that the slow tests start, into .venv/s3 unless the machine has it.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$(cd "${VENV:-.venv}" && pwd)/s3

if [ -x "$prefix/bin/weed" ] || command -v weed >/dev/null; then exit 0; fi
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "The tests on S3 need SeaweedFS: put its weed on PATH, or install micromamba to have it fetched." >&2
  exit 2
}
"$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge seaweedfs=4.18
