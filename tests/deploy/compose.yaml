# What the tests add to deploy/compose.yaml.

# The name of a container that is down would otherwise be looked up outside.
x-alone: &alone
  dns: [127.0.0.1]

# As under Kubernetes, and with no temporary folder at all.
x-read-only: &read-only
  <<: *alone
  read_only: true

services:
  nats1: *read-only
  nats2: *read-only
  nats3: *read-only
  router: *read-only
  planner: *read-only
  negotiator: *read-only
  web: *alone
  gate: *alone
  aggregator: { <<: *read-only, environment: { BATCHBUS_SNAPSHOT_EVENTS: "200" } }
  login: &with-programs { <<: *alone, volumes: ["../tests/deploy/inside:/test:ro"] }
  agent:
    <<: *with-programs
    # Small disks for jobs' TMPDIR and scripts, which a test can fill.
    tmpfs: ["/var/tmp:exec,size=8m,nr_inodes=500,mode=1777", "/var/spool/batchbus:exec,size=8m,nr_inodes=500,mode=711"]
  admin: { <<: [*with-programs, *read-only] }
