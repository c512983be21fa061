# Outboard's two images. `deploy/images/build` makes both, and docs/containers.md says how to use them.
# The context holds `outboard`, built for the image's architecture, `register` from this folder, and `notices/`.

# Any image with glibc and a shell.
ARG BASE=ubuntu:24.04

FROM ${BASE} AS program
COPY outboard /usr/local/bin/outboard
RUN outboard --version || { \
      echo "outboard: the base image's C library cannot run Outboard; give a BASE with a newer glibc" >&2; exit 1; }
COPY notices /usr/share/doc/outboard
LABEL org.opencontainers.image.licenses="MIT OR Apache-2.0"

# In place of a CUDA base image: its programs use the pool that OUTBOARD_SERVER names.
FROM program AS client
# The installation's own copy of the program becomes a link, which halves the layer.
RUN outboard install --hide-driver && ln -sf /usr/local/bin/outboard /opt/outboard/outboard
COPY register /opt/outboard/lib/register
# `void` keeps NVIDIA's runtime from adding its driver. PYTHONPATH holds only the plugin that JAX needs.
ENV NVIDIA_VISIBLE_DEVICES=void PYTHONPATH=/opt/outboard/lib/python${PYTHONPATH:+:$PYTHONPATH}
LABEL org.opencontainers.image.title="Outboard client"

# Start it with `--gpus all`. The Helm chart runs the device plugin from it too.
FROM program AS server
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility OUTBOARD_STATE_DIR=/var/lib/outboard
VOLUME /var/lib/outboard
EXPOSE 7462
ENTRYPOINT ["outboard"]
CMD ["serve", "--listen", "0.0.0.0:7462"]
LABEL org.opencontainers.image.title="Outboard server"
