# A worker's host: docker compose -f deploy/hosts/worker.yaml up. See docs/deploy.md.
name: ferrofm-worker

services:
  worker:
    extends: { file: process.yaml, service: process }
    command: worker --coordinator ${FERROFM_COORDINATOR:?give the coordinator's IP:PORT} --listen 0.0.0.0:7070
    environment:
      FERROFM_DEVICE: cpu
    # Only for metrics. By default it is a free port on the host's loopback.
    ports: ["${FERROFM_ADDRESS:-127.0.0.1:}:7070"]

volumes:
  unused:
