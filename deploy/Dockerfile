# Build from the root of the checkout:
#   docker build -f deploy/Dockerfile -t mlserver-onnx-openvino:0.3.0 .
# The base needs Python 3.11 or 3.12 as `python3`, with its venv module.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY codecs /source/codecs
COPY native /source/native
COPY runtime /source/runtime
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
        "/source[audio,image,text]"

FROM ${BASE_IMAGE}
COPY --from=build /opt/venv /opt/venv
# Nothing is written outside /tmp, so any UID and a read-only root will do.
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/tmp \
    PYTHONUNBUFFERED=1 \
    MLSERVER_DEBUG=false \
    MLSERVER_PARALLEL_WORKERS=0 \
    MLSERVER_METRICS_DIR=/tmp/metrics \
    MLSERVER_ENVIRONMENTS_DIR=/tmp/environments \
    MLSERVER_MODEL_REPOSITORY_IMPLEMENTATION=mlserver_onnx_openvino.VersionedRepository \
    MLSERVER_MODEL_URI=/mnt/models
WORKDIR /opt/empty
USER 1000
EXPOSE 8080 8081 8082
# Models are found through MLSERVER_MODEL_URI. Started in their folder, MLServer would
# let a stray settings.json there change its ports. Seldon names a folder of its own.
CMD ["sh", "-c", "exec mlserver start \"${MLSERVER_MODELS_DIR:-/opt/empty}\""]
