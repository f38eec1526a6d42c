# torch's wheels bring the CUDA libraries, and the container toolkit brings the driver, so a plain
# base serves NVIDIA GPUs and CPUs alike. See docs/docker.md.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# torch.compile needs a compiler and Python.h. Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 1000 --home-dir /cache --no-create-home frcnn \
    && install -d -m 1777 /cache /work

# HOME and USER are for a --user that has no entry in /etc/passwd.
ENV PATH=/opt/venv/bin:$PATH HOME=/cache XDG_CACHE_HOME=/cache USER=frcnn PYTHONUNBUFFERED=1 \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /work
# tini passes signals on to the trainer and reaps its workers.
ENTRYPOINT ["tini", "--"]
CMD ["frcnn", "train"]

# The address of another of PyTorch's builds, such as CUDA 12.6 for older drivers and the V100.
ARG TORCH_INDEX=""
COPY requirements.txt /opt/frcnn/
RUN if [ -n "$TORCH_INDEX" ]; then \
        grep -E '^torch(vision)?==' /opt/frcnn/requirements.txt >/opt/frcnn/torch.txt \
        && pip install --no-cache-dir --index-url "$TORCH_INDEX" --requirement /opt/frcnn/torch.txt; \
    fi \
    && pip install --no-cache-dir --requirement /opt/frcnn/requirements.txt

COPY . /opt/frcnn/
RUN pip install --no-cache-dir --no-deps /opt/frcnn
USER 1000
