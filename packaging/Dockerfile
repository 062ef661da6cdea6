# Images for a cluster. Build them at the top of a clone:
#
#   docker build -f packaging/Dockerfile --target executor -t recmill:executor .
#   docker build -f packaging/Dockerfile --target trainer -t recmill:cuda .
#
# For executors that also score days, add --build-arg EXTRA=cpu.

FROM python:3.11-slim-bookworm AS wheels
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /source /source/packaging/fbgemm-cpu \
 && cp /source/packaging/constraints.txt /wheels

FROM python:3.11-slim-bookworm AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps tini \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 185 recmill
ENV PYTHONUNBUFFERED=1 NUMBA_CACHE_DIR=/tmp/numba PYSPARK_PYTHON=/usr/local/bin/python

# Spark's drivers and executors, on Kubernetes or in YARN's Docker runtime.
FROM base AS executor
ARG EXTRA=spark
RUN --mount=from=wheels,source=/wheels,target=/wheels \
    pip install --no-cache-dir --constraint /wheels/constraints.txt --find-links /wheels "$(echo /wheels/recmill-*.whl)[$EXTRA]" \
 && ln -s "$(python -c 'import pyspark; print(pyspark.__path__[0])')" /opt/spark \
 && ln -s "$(python -c 'import spark_jobs; print(spark_jobs.__path__[0])')" /opt/spark_jobs
COPY packaging/spark-entrypoint.sh /opt/entrypoint.sh
ENV SPARK_HOME=/opt/spark
USER 185
WORKDIR /home/recmill
ENTRYPOINT ["tini", "-s", "--", "bash", "/opt/entrypoint.sh"]

# Training and serving on GPUs. torch's wheels bring CUDA, so the host needs only NVIDIA's driver and container toolkit.
FROM base AS trainer
# Triton compiles a launcher for each kernel at run time, and `train.compile` also compiles C++.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends g++ gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheels,source=/wheels,target=/wheels \
    pip install --no-cache-dir --constraint /wheels/constraints.txt "$(echo /wheels/recmill-*.whl)[cuda]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 185
WORKDIR /home/recmill
ENTRYPOINT ["tini", "--", "recmill"]
