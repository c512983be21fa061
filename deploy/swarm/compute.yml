# The compute containers and the launcher, for Swarm and for Compose. `cluster` sets the variables.
version: "3.8"

x-member: &member
  image: ${IMAGES}/compute
  init: true
  networks: [mpi]
  secrets: [host-key, user-key, pool]
  volumes:
    - {type: bind, source: "${SHARED}", target: /shared}
    - {type: tmpfs, target: /run/cluster}

services:
  compute:
    <<: *member
  launcher:
    <<: *member
    hostname: launcher
    command: [sleep, infinity]

secrets:
  host-key: {file: "${STATE}/host-key"}
  user-key: {file: "${STATE}/user-key"}
  pool: {file: "${STATE}/pool.json"}
