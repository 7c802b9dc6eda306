# One machine's real stack; docs/demo.md has the commands. Kafka and Redis have no passwords, so ports stay on loopback.
name: curbcast

x-curbcast: &curbcast
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    kafka: { condition: service_healthy }
    redis: { condition: service_healthy }

x-settings: &settings
  CURBCAST_KAFKA: kafka:19092
  CURBCAST_REDIS: redis://redis:6379
  # These come from your shell or .env. Paths are those inside a container, where ./deploy is /deploy.
  CURBCAST_PREFIX:
  CURBCAST_TIMEZONE:
  CURBCAST_INTERVAL:
  CURBCAST_CONFIG:
  CURBCAST_ZONES:
  CURBCAST_MODELS:
  CURBCAST_MAPPING:

x-files: &files
  - ./deploy:/deploy:ro

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    stop_grace_period: 60s
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      # Setting any KAFKA_* variable drops all of the image's own defaults.
      CLUSTER_ID: Y3VyYmNhc3QtY29tcG9zZQ
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # Workers create the topics, each with the partitions and clean-up policy that it needs.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 15s
      timeout: 15s
      retries: 5
      start_period: 60s

  redis:
    image: redis:8.8.3-alpine
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      # While it loads its file, Redis answers with an error.
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      timeout: 3s
      retries: 5
      start_period: 60s

  # It has no fixed name and a range of ports, so that `--scale worker=3` works.
  worker:
    <<: *curbcast
    command: [worker]
    ports: ["127.0.0.1:8060-8067:8060"]
    volumes: *files
    environment:
      <<: *settings
      CURBCAST_METRICS: 0.0.0.0:9464
      # With a token, the other containers reach the query API at http://worker:8060.
      CURBCAST_API: ${CURBCAST_API_TOKEN:+0.0.0.0:8060}
      CURBCAST_API_NAMES: ${CURBCAST_API_TOKEN:+worker}
      CURBCAST_API_TOKEN:
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz', timeout=3)"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 60s

  dashboard:
    <<: *curbcast
    # Beyond a container's loopback it needs a token. Unless you set one, it makes one up and logs it.
    entrypoint:
      - sh
      - -c
      - |
        if [ -z "$$CURBCAST_DASHBOARD_TOKEN" ]; then
          export CURBCAST_DASHBOARD_TOKEN="$$(python -c 'import secrets; print(secrets.token_hex(16))')"
          echo "Token: $$CURBCAST_DASHBOARD_TOKEN"
        fi
        exec curbcast dashboard --host 0.0.0.0 --port 8050
    ports: ["127.0.0.1:8050:8050"]
    volumes: *files
    environment:
      <<: *settings
      CURBCAST_DASHBOARD_TOKEN:
      CURBCAST_API_TOKEN:
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8050/healthz', timeout=3)"]
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 30s

  simulator:
    <<: *curbcast
    profiles: [simulator]
    restart: "no"
    command: [simulate, --couriers, "300", --ping-s, "5", --rides-per-day, "30000"]
    volumes: *files
    environment: *settings

volumes:
  kafka:
  redis:
