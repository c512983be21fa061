# One server. `cluster` writes a copy for each, so that each has a name, a key and a token of its own.
version: "3.8"

services:
  server-@NUMBER@:
    image: ${IMAGES}/server
    init: true
    entrypoint:
      - sh
      - -c
      - install -m 600 /run/secrets/*.json /var/lib/outboard && exec outboard serve "$$@"
      - serve
    command: --listen 0.0.0.0:7462 --advertise server-@NUMBER@ ${SERVE_OPTIONS}
    networks: [mpi]
    secrets:
      - {source: server-@NUMBER@-key, target: key.json}
      - {source: server-@NUMBER@-tokens, target: tokens.json}
    deploy: @DEPLOY@

secrets:
  server-@NUMBER@-key: {file: "${STATE}/server-@NUMBER@/key.json"}
  server-@NUMBER@-tokens: {file: "${STATE}/server-@NUMBER@/tokens.json"}

networks:
  mpi: {external: true, name: "${NETWORK}"}
