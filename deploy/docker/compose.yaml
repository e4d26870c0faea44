# muond with Prometheus and Grafana, on the host's loopback. Not yet run with a container engine.
#   MUOND_DATA=$HOME/experiments docker compose up --detach
#   docker compose exec muond muonctl submit job.yaml --wait
# Grafana is then at http://127.0.0.1:3000. A restart of the container ends the workers too, and
# their runs go on from the last checkpoint.
name: muond
services:
  muond:
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    init: true
    network_mode: host
    restart: unless-stopped
    shm_size: 2gb
    volumes:
      - state:/var/lib/muond
      - ${MUOND_DATA:?set MUOND_DATA to the folder with your jobs and data}:/data
    healthcheck:
      test: [CMD, test, -s, /var/lib/muond/dashboard.token]
      interval: 5s

  prometheus:
    image: prom/prometheus:v3.5.0
    # muond's user, who alone can read the token.
    user: "1000:65534"
    network_mode: host
    restart: unless-stopped
    depends_on:
      muond: {condition: service_healthy}
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - prometheus:/prometheus
      - ../prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../alerts.yml:/etc/prometheus/alerts.yml:ro
      - type: volume
        source: state
        target: /etc/prometheus/dashboard.token
        read_only: true
        volume: {subpath: dashboard.token}

  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
    volumes:
      - grafana:/var/lib/grafana
      - ../grafana-dashboard.json:/etc/grafana/dashboards/muond.json:ro
    configs:
      - {source: datasource, target: /etc/grafana/provisioning/datasources/muond.yaml}
      - {source: dashboards, target: /etc/grafana/provisioning/dashboards/muond.yaml}

configs:
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - {name: Prometheus, type: prometheus, url: "http://127.0.0.1:9090", isDefault: true}
  dashboards:
    content: |
      apiVersion: 1
      providers:
        - {name: muond, options: {path: /etc/grafana/dashboards}}

volumes:
  state:
  prometheus:
  grafana:
