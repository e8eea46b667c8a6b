# docker build --build-arg VLLM_VERSION=<a tested release> -t vllm-ucm .
ARG VLLM_VERSION
FROM vllm/vllm-openai:v${VLLM_VERSION}

RUN apt-get update && apt-get install -y --no-install-recommends libzstd-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,target=/src,rw python3 -m pip install --no-cache-dir /src && ucm-adapt check
ENV ENABLE_UCM_PATCH=1
