# What the tests add to deploy/compose.yaml.

# The name of a container that is down would otherwise be looked up outside.
x-alone: &alone
  dns: [127.0.0.1]

services:
  nats1: *alone
  nats2: *alone
  nats3: *alone
  router: *alone
  planner: *alone
  negotiator: *alone
  web: *alone
  gate: *alone
  aggregator: { <<: *alone, environment: { BATCHBUS_SNAPSHOT_EVENTS: "200" } }
  agent: &with-programs { <<: *alone, volumes: ["../tests/deploy/inside:/test:ro"] }
  login: *with-programs
  admin: *with-programs
