# A shard's host: FERROFM_ADDRESS=IP:PORT docker compose -f deploy/hosts/shard.yaml up. See docs/deploy.md.
name: ferrofm-shard

services:
  shard:
    extends: { file: process.yaml, service: process }
    command: >-
      shard --coordinator ${FERROFM_COORDINATOR:?give the coordinator's IP:PORT}
      --listen 0.0.0.0:7070 --advertise ${FERROFM_ADDRESS:?give the IP:PORT at which others reach this shard}
    ports: ["${FERROFM_ADDRESS}:7070"]

volumes:
  unused:
