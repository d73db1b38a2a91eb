# What the tests add to deploy/compose.yaml.

# The name of a container that is down would otherwise be looked up outside.
x-alone: &alone
  dns: [127.0.0.1]

services:
  # With two threads on a busy machine, 2.10.27 can lose a race as it starts, and then sends no Raft message.
  nats1: &nats { <<: *alone, environment: { GOMAXPROCS: "1" } }
  nats2: *nats
  nats3: *nats
  router: *alone
  planner: *alone
  negotiator: *alone
  web: *alone
  gate: *alone
  aggregator: { <<: *alone, environment: { BATCHBUS_SNAPSHOT_EVENTS: "200" } }
  agent: &with-programs { <<: *alone, volumes: ["../tests/deploy/inside:/test:ro"] }
  login: *with-programs
  admin: *with-programs
