# One relay, for the containers on the network "mail". docs/containers.md has the steps that go with it.
# Compose has checked this file, and the relay its settings. It has not been run under a container engine.

services:
  relay:
    build:
      context: ..
      dockerfile: config/Containerfile
    image: localhost/relay
    restart: unless-stopped
    environment:
      RELAY__HOSTNAME: relay.example.com
      # No port is published, since a client from outside could seem to come from this network.
      RELAY__LISTENERS__0__TRUSTED_NETWORKS: 172.30.25.0/24,127.0.0.1
      # Without a provider's URL, mail goes by MX.
      RELAY_ROUTE_URL: ${RELAY_ROUTE_URL:-}
    networks: [mail]
    volumes: [queue:/var/lib/relay]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # Keep this above stop_timeout.
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:2580/healthz')"]
      interval: 10s
      timeout: 5s
      start_period: 60s

networks:
  mail:
    name: mail
    ipam:
      config:
        - subnet: 172.30.25.0/24

volumes:
  queue:
