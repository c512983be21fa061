# What Swarm adds to compute.yml. Ranks talk to each other directly, so no service has a virtual address.
version: "3.8"

services:
  compute:
    hostname: "compute-{{.Task.Slot}}"
    deploy:
      endpoint_mode: dnsrr
      replicas: ${CONTAINERS}
  launcher:
    deploy:
      endpoint_mode: dnsrr
      # `docker exec` reaches only the containers of its own node.
      placement: {constraints: ["node.id == ${NODE}"]}
