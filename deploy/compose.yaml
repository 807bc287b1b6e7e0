# MODEL=Qwen/Qwen3-8B-FP8 docker compose -f deploy/compose.yaml up
# Ports are published on loopback only. Before widening one, set VLLM_API_KEY.
name: octavo

services:
  octavo:
    image: octavo:cuda
    build: { context: .., target: cuda }
    command: ${MODEL:-} ${OCTAVO_ARGS:-}
    environment: [HF_TOKEN, VLLM_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/cache"]
    shm_size: 1gb
    # Longer than --shutdown-timeout.
    stop_grace_period: 40s
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    # Anyone who reaches the port may look, and there is no account that could change anything.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/octavo.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/octavo.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/octavo.yaml:ro
      - ./grafana/octavo.json:/etc/grafana/dashboards/octavo.json:ro
    restart: unless-stopped

volumes:
  models:
  metrics:
