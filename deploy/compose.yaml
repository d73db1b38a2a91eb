# A whole cluster on one machine. docs/deploy.md describes its variables, and the Makefile's tasks for it.
name: batchbus

x-container: &container
  image: ${BATCHBUS_IMAGE:-batchbus}
  pull_policy: never
  init: true
  restart: unless-stopped
  logging: { driver: json-file, options: { max-size: 20m, max-file: "3" } }
  depends_on:
    init: { condition: service_completed_successfully }

x-confined: &confined
  <<: *container
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-nats: &nats
  <<: *confined
  image: ${NATS_IMAGE:-nats:2.14.5-alpine}
  pull_policy: missing
  user: "900:900"
  entrypoint: [sh, /nats/run-nats.sh, /store]
  # It fails without a majority, and while a stream is behind or cannot be written.
  healthcheck:
    test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    timeout: 5s
    start_period: 2m

x-credential: &credential
  BATCHBUS_CREDENTIAL: /secret/credential.json

x-users: &users
  USERS: ${BATCHBUS_USERS:-alice:2001 bob:2002}

services:
  init:
    image: ${BATCHBUS_IMAGE:-batchbus}
    pull_policy: never
    build: { context: .., dockerfile: deploy/Dockerfile, args: { BASE: "${BASE_IMAGE:-python:3.13-slim}" } }
    user: root
    network_mode: none
    command: [/opt/batchbus/bin/python, /opt/batchbus/deploy/provision.py]
    environment: { <<: *users, MOST_NODES: "${MOST_NODES:-16}" }
    healthcheck: { disable: true }
    volumes:
      - cluster:/var/lib/batchbus
      - nats:/var/lib/batchbus/nats
      - router:/volumes/router
      - planner:/volumes/planner
      - negotiator:/volumes/negotiator
      - aggregator:/volumes/aggregator
      - gate:/volumes/gate
      - socket:/volumes/socket
      - nodes:/volumes/nodes
      - users:/volumes/users
      - history:/volumes/history
      - store1:/volumes/store1
      - store2:/volumes/store2
      - store3:/volumes/store3

  nats1: { <<: *nats, command: [-n, nats1, --config, compose.conf], volumes: ["nats:/nats:ro", "store1:/store"] }
  nats2: { <<: *nats, command: [-n, nats2, --config, compose.conf], volumes: ["nats:/nats:ro", "store2:/store"] }
  nats3: { <<: *nats, command: [-n, nats3, --config, compose.conf], volumes: ["nats:/nats:ro", "store3:/store"] }

  router:
    <<: *confined
    command: [batchbus, serve, router]
    deploy: { replicas: "${SCALE_ROUTER:-1}" }
    # Every volume is on one disk, so this one shows how full the stores' is.
    environment: { <<: *credential, BATCHBUS_STORE: /secret }
    volumes: ["router:/secret:ro"]

  planner:
    <<: *confined
    command: [batchbus, serve, planner]
    deploy: { replicas: "${SCALE_PLANNER:-1}" }
    environment: *credential
    volumes: ["planner:/secret:ro"]

  negotiator:
    <<: *confined
    command: [batchbus, serve, negotiator]
    deploy: { replicas: "${SCALE_NEGOTIATOR:-1}" }
    environment: *credential
    volumes: ["negotiator:/secret:ro"]

  aggregator:
    <<: *confined
    command: [batchbus, serve, aggregator]
    deploy: { replicas: "${SCALE_AGGREGATOR:-1}" }
    environment:
      <<: *credential
      BATCHBUS_WEB: 0.0.0.0:8080
      BATCHBUS_WEB_URL: http://127.0.0.1:${WEB_PORT:-8080}
    volumes: ["aggregator:/secret:ro", "history:/var/lib/batchbus"]

  web:
    <<: *confined
    command: [/opt/batchbus/bin/python, /opt/batchbus/deploy/forward.py]
    environment: { BATCHBUS_HEALTH: "8080" }
    ports: ["127.0.0.1:${WEB_PORT:-8080}:8080"]

  gate:
    <<: *container
    user: root # Only to make the users that it names.
    hostname: login # What rules see as submit_host.
    entrypoint: [/opt/batchbus/deploy/with-users, setpriv, --reuid=900, --regid=900, --clear-groups]
    command: [batchbus, serve, gate]
    environment: { <<: [*credential, *users], BATCHBUS_DIR: /run/batchbus }
    volumes: ["gate:/secret:ro", "socket:/run/batchbus"]

  agent:
    <<: *container
    user: root # It runs jobs as their owners.
    entrypoint: [/opt/batchbus/deploy/following-users]
    command: [/opt/batchbus/deploy/node]
    deploy: { replicas: "${SCALE_AGENT:-1}" }
    environment: { NODE_RESOURCES: "${NODE_RESOURCES:-}" }
    volumes: ["nodes:/nodes", "users:/users:ro", "home:/home"]

  login:
    <<: *container
    user: root
    hostname: login
    entrypoint: [/opt/batchbus/deploy/following-users]
    command: [sleep, infinity]
    environment: { BATCHBUS_DIR: /run/batchbus }
    healthcheck: { test: [CMD, test, -S, /run/batchbus/gate.sock] }
    volumes: ["socket:/run/batchbus:ro", "users:/users:ro", "home:/home"]

  # docker compose run --rm admin credentials list
  admin:
    <<: *confined
    profiles: [admin]
    restart: "no"
    depends_on: {}
    entrypoint: [batchbus]
    environment: { TMPDIR: /var/lib/batchbus } # A backup through a pipe is first copied whole.
    healthcheck: { disable: true }
    volumes: ["cluster:/var/lib/batchbus", "nats:/var/lib/batchbus/nats"]

volumes:
  { cluster, nats, router, planner, negotiator, aggregator, gate, socket, nodes, users, history, home,
    store1, store2, store3 }
