#!/usr/bin/env bash
# Runs Airflow on 127.0.0.1 with the demo's pipeline, until Ctrl-C. PORT chooses its port, and FOLDER its place.
set -euo pipefail
cd "$(dirname "$0")/.."
ours=$(cd "${VENV:-.venv}" && pwd)
theirs=$(cd "${AIRFLOW_VENV:-.venv-airflow}" && pwd)
folder=$(realpath -m "${FOLDER:-recmill-airflow}")
url=http://127.0.0.1:${PORT:-8080}

[ -f "$folder/shop/pipeline.yaml" ] || "$ours/bin/recmill" demo "$folder/shop" --data-only
[ ! -d "$ours/jdk/lib/jvm" ] || export JAVA_HOME=$ours/jdk/lib/jvm
export PATH=$theirs/bin:$ours/bin:$PATH PYSPARK_PYTHON=$ours/bin/python SPARK_LOCAL_IP=127.0.0.1
export SPARK_HOME; SPARK_HOME=$("$ours/bin/python" -c 'import pyspark; print(pyspark.__path__[0])')
export RECMILL_PIPELINES=$folder/shop/pipeline.yaml AIRFLOW_HOME=$folder/airflow
export AIRFLOW_CONN_SPARK_DEFAULT='{"conn_type": "spark", "host": "local[*]"}'
export AIRFLOW__CORE__DAGS_FOLDER=$PWD/airflow_dags AIRFLOW__CORE__LOAD_EXAMPLES=false AIRFLOW__CORE__PARALLELISM=2
export AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION=false AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS=true
export AIRFLOW__API__BASE_URL=$url AIRFLOW__CORE__EXECUTION_API_SERVER_URL=$url/execution/

mkdir -p "$AIRFLOW_HOME"
log=$AIRFLOW_HOME/services.log
airflow db migrate >"$log" 2>&1 || { cat "$log"; exit 2; }
# Not `airflow standalone`, whose log servers listen on every address.
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT
airflow api-server --host 127.0.0.1 --port "${PORT:-8080}" --workers 1 >>"$log" 2>&1 &
airflow dag-processor >>"$log" 2>&1 &
airflow scheduler --skip-serve-logs >>"$log" 2>&1 &
echo "Airflow is starting, and will work through the shop's two weeks, a day a minute or so. Stop it with Ctrl-C."
echo "  $url/dags/recmill_shop"
echo "  $ours/bin/recmill ui $RECMILL_PIPELINES    # the runs and models"
wait -n || echo "A part of Airflow has ended. See $log" >&2
