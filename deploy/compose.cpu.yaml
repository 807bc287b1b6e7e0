# With no GPU: docker compose -f deploy/compose.yaml -f deploy/compose.cpu.yaml up
services:
  octavo:
    image: octavo:cpu
    build: { target: cpu }
    deploy: !reset null
