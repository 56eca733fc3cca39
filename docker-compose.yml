# Needs REDIS_PASSWORD and FLOWER_PASSWORD, in the environment or in .env. See docs/deployment.md.

x-environment: &environment
  CELERIAC_URL: redis://:${REDIS_PASSWORD:?Set REDIS_PASSWORD to letters and digits}@redis:6379/0
  CELERIAC_HISTORY: postgresql+psycopg://postgres:${POSTGRES_PASSWORD:-${REDIS_PASSWORD}}@postgres:5432/postgres
  CELERIAC_APP: ${CELERIAC_APP:-celeriac.demo.reminders:app}

x-celeriac: &celeriac
  build: .
  user: "1000"
  init: true
  restart: unless-stopped
  environment: *environment
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: redis:8
    user: redis
    restart: unless-stopped
    command:
      - redis-server
      - --port
      - "6379"
      - --requirepass
      - ${REDIS_PASSWORD}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: redis-cli ping | grep PONG
      interval: 2s
      retries: 150
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]

  # Not in depends_on, since runs go on without it.
  postgres:
    image: postgres:18
    restart: unless-stopped
    user: postgres
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-${REDIS_PASSWORD}}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]

  orchestrator:
    <<: *celeriac
    command: [celeriac, worker, -Q, turns]
    stop_grace_period: 10m
    environment:
      <<: *environment
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
      ANTHROPIC_BASE_URL: ${ANTHROPIC_BASE_URL:-https://api.anthropic.com}

  worker:
    <<: *celeriac
    command: [celeriac, worker, -X, turns]
    stop_grace_period: 10m
    deploy:
      replicas: 2

  flower:
    <<: *celeriac
    command: [celeriac, flower, --address=0.0.0.0, --port=5555]
    ports: ["127.0.0.1:5555:5555"]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?Set FLOWER_PASSWORD}

  # Stands in for Claude in the demo, when there is no key.
  scripted:
    <<: *celeriac
    profiles: [scripted]
    command: [python, -m, celeriac.demo.script, 0.0.0.0, "8000"]
    environment: {}

volumes:
  redis:
  postgres:
