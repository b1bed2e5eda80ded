# An image for `unbroken node`, with CUDA, torch and the compilers that torch.compile and DeepSpeed call.
# It copies unbroken from a clone:  docker build --file Dockerfile --tag unbroken:0.2.0 PATH_OF_THE_CLONE
# torch 2.13 is built for CUDA 13.0, which needs an NVIDIA driver of version 580 or later on the host.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++-13 libibverbs1 ibverbs-providers python3.12-dev python3.12-venv tini \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH CXX=g++-13
RUN python3.12 -m venv /opt/venv && pip install --no-cache-dir torch==2.13.0

WORKDIR /opt/unbroken
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY configs configs
COPY launchers launchers
COPY src src
RUN pip install --no-cache-dir --constraint constraints.txt '.[deepspeed,s3,wandb]'

WORKDIR /job
# tini passes SIGTERM on, and reaps what a killed rank leaves.
ENTRYPOINT ["tini", "--", "unbroken"]
