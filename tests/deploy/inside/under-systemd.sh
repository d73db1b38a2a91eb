# Every unit, on a machine that has just booted with batchbus installed. The first failure ends it.
set -eu
export PATH=/opt/batchbus/bin:$PATH BATCHBUS_TIMEOUT=120
await() { tries=0; until "$@"; do [ $((tries += 1)) -lt 120 ]; sleep 1; done; }
refused() { if "$@"; then echo "this should have failed: $*"; exit 1; fi; }

useradd --create-home ann
cd /home/ann
mkdir -m 700 /etc/batchbus
echo LISTEN=127.0.0.1 >/etc/batchbus/environment
systemctl start batchbus-head
await test -S /run/batchbus/gate.sock
BATCHBUS_DIR=/var/lib/batchbus batchbus credentials issue node n1 --out /etc/batchbus/node.json
systemctl start batchbus-agent

for node in host1 n1; do
  setpriv --reuid=ann --regid=ann --clear-groups qsub -l select=1:mem=100mb:host=$node -- \
    /bin/sh -c "echo \$\$ >$node; until [ -e go ]; do sleep 1; done; exit 7"
  await test -s $node
done
systemctl restart batchbus-agent batchbus-head
for node in host1 n1; do
  grep batchbus-jobs.service/batchbus-job "/proc/$(cat $node)/cgroup"
done
echo "passed: jobs outlive a restart, in their groups"

refused systemctl restart batchbus-jobs
# This is what needrestart asks before it restarts a unit.
[ "$(systemctl show --property=RefuseManualStop batchbus-jobs.service)" = RefuseManualStop=yes ]
kill -0 "$(cat host1)" "$(cat n1)"
echo "passed: the jobs' unit refuses a restart"

touch go
await qstat -x
batchbus wait 1 2 || true
systemctl start batchbus-daily
test -s /var/lib/batchbus-backups/*.backup
[ "$(cat /var/log/batchbus/* | grep -c ';E;.*Exit_status=7')" = 2 ]
echo "passed: there is a backup, and the accounting log has their exit status"

daily_without() {
  rm -rf /var/lib/batchbus-backups /var/log/batchbus
  touch "$1" # A file, where the unit wants its folder.
  refused systemctl start batchbus-daily
  systemctl stop batchbus-backup batchbus-accounting
}
daily_without /var/lib/batchbus-backups
grep -q ';E;' /var/log/batchbus/*
daily_without /var/log/batchbus
test -s /var/lib/batchbus-backups/*.backup
echo "passed: the backup and the accounting log each go on when the other fails"

cat >/run/take.py <<'END'
import os, sys
from batchbus_agent.cgroups import take_cgroups
group = f"/sys/fs/cgroup/system.slice/{sys.argv[1]}.service"
for name in os.listxattr(group):
    os.removexattr(group, name)
with open(f"/run/{sys.argv[1]}", "w") as verdict:
    print("taken" if take_cgroups("") else "left", file=verdict)
END
for delegate in yes no; do
  systemd-run --unit=delegate-$delegate --property=Delegate=$delegate --property=CPUQuota=100% \
    /opt/batchbus/bin/python /run/take.py delegate-$delegate
  await test -s /run/delegate-$delegate
done
[ "$(cat /run/delegate-yes) $(cat /run/delegate-no)" = "taken left" ]
echo "passed: a delegated group is found without its mark, and no other is taken"

systemctl stop batchbus-agent batchbus-head
systemctl kill --signal=KILL batchbus-jobs
await test ! -e /sys/fs/cgroup/system.slice/batchbus-jobs.service
echo "passed: the jobs' unit can be ended on purpose"

rm -r /var/lib/batchbus
BATCHBUS_DIR=/var/lib/batchbus batchbus init --server 127.0.0.1
core="router planner negotiator aggregator"
for service in $core gate; do cp -p /var/lib/batchbus/credentials/$service.json /etc/batchbus/; done
systemctl start batchbus-nats batchbus-gate $(printf 'batchbus-core@%s ' $core)
await setpriv --reuid=ann --regid=ann --clear-groups qsub -h -- /bin/true
for service in $core; do
  pid=$(systemctl show --property=MainPID --value batchbus-core@$service)
  uid=$(stat -c %u /proc/$pid)
  [ "$uid" != 0 ]
  readable=$(nsenter --mount --target=$pid --setuid=$uid --setgid=$uid \
    sh -c 'grep -ls password /run/batchbus-*/*.json /etc/batchbus/*.json /var/lib/batchbus/*/*.json; :')
  [ "$readable" = /run/batchbus-$service/credential.json ]
done
systemctl stop batchbus-core@router
test ! -e /run/batchbus-router
echo "passed: each core service has its own credential, and cannot read another's"
