#!/usr/bin/env bash
# Makes an environment that has Airflow and nothing of recmill's. Its Spark provider would overwrite pyspark's files.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${AIRFLOW_VENV:-.venv-airflow}
wanted="$(cksum <packaging/airflow-requirements.txt) $PWD"
[ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ] || exit 0

echo "Installing Airflow into $venv."
"${VENV:-.venv}/bin/python" -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check --requirement packaging/airflow-requirements.txt
echo "$wanted" >"$venv/installed"
