# The image of the compute containers and the launcher. `deploy/swarm/cluster up` builds it, with Kokkos's source in
# the context. It holds no key, token or password: `start` takes those from the deployment's secrets.

# Outboard's client image, on Debian or Ubuntu.
ARG BASE=outboard/client
FROM ${BASE}

# Installing the SSH server makes host keys, which must go in the same layer.
COPY packages /opt/cluster/packages
RUN packages=$(cat /opt/cluster/packages) && \
    if ! dpkg-query --status $packages >/dev/null 2>&1; then \
      apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $packages; \
    fi && rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/*

# As `outboard arch kokkos` prints it.
ARG KOKKOS_ARCH
COPY build-kokkos kokkos.tar /opt/cluster/
RUN /opt/cluster/build-kokkos /opt/cluster/kokkos.tar "$KOKKOS_ARCH"

COPY start enter /opt/cluster/
COPY ssh_config /etc/ssh/ssh_config.d/cluster.conf
# The user is the owner of the shared folder, who may be root.
ENV OUTBOARD_CONFIG_DIR=/run/cluster/outboard OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
WORKDIR /shared
ENTRYPOINT ["/opt/cluster/start"]
CMD ["/usr/sbin/sshd", "-D", "-e", "-f", "/run/cluster/sshd_config"]
