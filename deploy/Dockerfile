# From the repository's root: docker build --file deploy/Dockerfile --tag ferrofm:cpu .
# With --build-arg CUDA=1 the image also holds the CUDA libraries. The host supplies the driver.

# Both images must be based on the same Debian release.
ARG FERROFM_BASE_IMAGE=debian:trixie-slim
ARG FERROFM_RUST_IMAGE=rust:1.100-trixie

FROM ${FERROFM_BASE_IMAGE} AS libtorch
RUN apt-get update && apt-get install --yes --no-install-recommends make python3-pip
ARG CUDA=0
COPY Makefile .
COPY deploy/wheel/python_version.py deploy/wheel/
RUN PIP_NO_CACHE_DIR=1 make libtorch CUDA=$CUDA \
    && cd .libtorch \
    && rm torch/lib/libtorch_python.so torch/lib/libtorch_cuda*.so \
    && mkdir /opt/libtorch \
    && cp --archive --link --parents torch/include torch/lib nvidia/*/lib ./*.dist-info /opt/libtorch \
    && rm -r /.libtorch

# The workspace with an empty source for every target. It changes only with the manifests, so the layer that
# compiles the dependencies stays cached.
FROM ${FERROFM_BASE_IMAGE} AS manifests
COPY . /ferrofm
WORKDIR /ferrofm
RUN echo 'fn main() {}' > /empty.rs \
    && find . -type f \( -name lib.rs -o -name main.rs -o -name build.rs \
        -o -path '*/benches/*.rs' -o -path '*/examples/*.rs' \) \
        -exec cp /empty.rs {} \; -o -type f ! -name 'Cargo.*' -delete \
    && find . -type d -empty -delete

FROM ${FERROFM_RUST_IMAGE} AS build
COPY --from=libtorch /opt/libtorch /opt/libtorch
ENV LIBTORCH=/opt/libtorch/torch
WORKDIR /ferrofm
COPY --from=manifests /ferrofm .
RUN cargo build --release --locked --package ferrofm
COPY . .
# Cargo detects changes by modification time, and the real sources may be older than the empty ones.
RUN find . -path ./target -prune -o -type f -exec touch {} + && cargo build --release --locked --package ferrofm

FROM ${FERROFM_BASE_IMAGE}
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -r /var/lib/apt/lists/*
COPY --from=libtorch /opt/libtorch /opt/libtorch
COPY deploy/compose /usr/local/bin
COPY --from=build /ferrofm/target/release/ferrofm /usr/local/bin
# A checkout made under a strict umask would make the scripts executable only by root.
RUN chmod a+rx /usr/local/bin/compose-*
# The second directory is where GKE mounts the NVIDIA driver.
ENV LD_LIBRARY_PATH=/opt/libtorch/torch/lib:/usr/local/nvidia/lib64
USER 65532:65532
# As process 1, ferrofm would ignore SIGTERM until it starts training, so tini is process 1.
ENTRYPOINT ["tini", "--", "ferrofm"]
