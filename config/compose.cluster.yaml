# Two relays on one queue in PostgreSQL. docs/containers.md has the steps that go with it.
# Compose has checked this file, and the relay its settings. It has not been run under a container engine.

services:
  relay:
    extends:
      file: compose.yaml
      service: relay
    deploy:
      replicas: 2
    environment:
      RELAY__STORE__URL: postgresql://relay@database/relay
      PGPASSWORD: ${DATABASE_PASSWORD:?give the database a password}
      RELAY__HTTP__TOKEN: ${ADMIN_TOKEN:?give the admin a token}
    networks: [store]
    # Each relay needs a folder of its own, but keeps nothing there that matters.
    volumes: [/var/lib/relay]
    depends_on:
      database:
        condition: service_healthy

  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: relay
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?give the database a password}
    networks: [store]
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, relay]
      interval: 5s

networks:
  mail:
    name: mail
    ipam:
      config:
        - subnet: 172.30.25.0/24
  store:
    internal: true

volumes:
  database:
