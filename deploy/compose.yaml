# knnd with a Dask cluster and Prometheus, on one machine:
#   KNND_TOKEN=$(openssl rand -hex 16) docker compose -f deploy/compose.yaml up --build
name: knnd

x-knnd: &knnd
  image: knnd
  restart: unless-stopped
  volumes:
    - data:/data
    - cache:/cache

services:
  knnd:
    <<: *knnd
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      KNND_TOKEN: ${KNND_TOKEN:?set KNND_TOKEN to 16 or more random characters}
      # No TLS, because the ports are published on this machine's loopback only.
      KNND_INSECURE: "1"
      KNND_DASK: tcp://scheduler:8786
      KNND_METRICS_PORT: "9464"
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]
    networks: [default, cluster]
    stop_grace_period: 40s
    depends_on: [scheduler]

  scheduler:
    <<: *knnd
    pull_policy: never
    command: dask scheduler --port 8786 --no-dashboard
    networks: [cluster]
    healthcheck:
      disable: true

  worker:
    <<: *knnd
    pull_policy: never
    command: dask worker tcp://scheduler:8786 --nthreads 2 --no-dashboard
    networks: [cluster]
    healthcheck:
      disable: true
    deploy:
      replicas: 2
    depends_on: [scheduler]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]

networks:
  # Whoever reaches a Dask scheduler can run code on its workers.
  cluster:
    internal: true

volumes:
  data:
  cache:
