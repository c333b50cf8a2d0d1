# Builds an image of fpvit for TPUs on GKE; see docs/pods.md. For GPUs, give --build-arg EXTRA=cuda.
# Python and the packages have the versions that CI runs.
FROM python:3.11-slim AS build
# A dependency that has no wheel needs a compiler, which the final image goes without.
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
RUN python -m venv /opt/fpvit
WORKDIR /source
COPY LICENSE README.md pyproject.toml setup.py ./
COPY configs configs
COPY data_prep data_prep
COPY fpvit fpvit
ARG EXTRA=tpu
RUN /opt/fpvit/bin/pip install --no-cache-dir --constraint fpvit/constraints.txt ".[${EXTRA}]"

FROM python:3.11-slim
COPY --from=build /opt/fpvit /opt/fpvit
ENV PATH=/opt/fpvit/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /work
CMD ["fpvit", "--help"]
