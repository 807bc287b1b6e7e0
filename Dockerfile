# docker build --target cuda -t octavo:cuda .
# docker build --target cpu -t octavo:cpu .
ARG BASE_IMAGE=debian:bookworm-slim
ARG NODE_IMAGE=node:24-bookworm-slim
# Its NCCL has to load on BASE_IMAGE, so this Ubuntu must not be the newer of the two systems.
ARG CUDA_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu22.04

FROM ${NODE_IMAGE} AS source
RUN apt-get update && apt-get install -y --no-install-recommends cmake g++ make
WORKDIR /source
COPY package.json package-lock.json ./
RUN npm ci --ignore-scripts
COPY . .

FROM source AS build-cpu
RUN deploy/image/stage.sh /opt/octavo -DOCTAVO_CUDA=OFF

# The toolkit is copied onto Debian, so that the addon is linked against the C library that it will run with.
FROM ${CUDA_IMAGE} AS toolkit
FROM source AS build-cuda
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
COPY --from=toolkit /usr/include/nccl.h /usr/include/
RUN deploy/image/stage.sh /opt/octavo -DOCTAVO_CUDA=ON

FROM ${BASE_IMAGE} AS runtime
# Group 0 may write the cache too, for clusters that assign their own user id.
RUN useradd --uid 10001 --create-home octavo && install -d -o octavo -g 0 -m 775 /cache
ENV PATH=/opt/octavo/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    HF_HOME=/cache \
    HEALTH_URL=http://127.0.0.1:8000/health
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s \
  CMD ["node", "-e", "fetch(process.env.HEALTH_URL).then((reply) => process.exit(reply.ok ? 0 : 1))"]
ENTRYPOINT ["octavo", "serve", "--host", "0.0.0.0"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/octavo /opt/octavo

# The CUDA runtime is linked into the addon, and the container runtime mounts the driver. NCCL is all that is left.
FROM runtime AS cuda
# Without these, NCCL reaches other nodes through TCP even where there is InfiniBand or RoCE.
USER root
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers && rm -r /var/lib/apt/lists
USER 10001
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    LD_LIBRARY_PATH=/opt/octavo/lib:/usr/local/nvidia/lib64:/usr/local/nvidia/lib
COPY --from=toolkit /usr/lib/*-linux-gnu/libnccl.so.2.* /opt/octavo/lib/libnccl.so.2
RUN ! ldd /opt/octavo/lib/libnccl.so.2 2>&1 | grep "not found"
COPY --from=build-cuda /opt/octavo /opt/octavo
