# A head node and an agent, on a machine that has just booted with batchbus installed. The first failure ends it.
set -eu
export PATH=/opt/batchbus/bin:$PATH BATCHBUS_TIMEOUT=120
await() { tries=0; until "$@"; do [ $((tries += 1)) -lt 120 ]; sleep 1; done; }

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

touch go
await qstat -x
batchbus wait 1 2 || true
systemctl start batchbus-daily
test -s /var/lib/batchbus-backups/*.backup
[ "$(cat /var/log/batchbus/* | grep -c ';E;.*Exit_status=7')" = 2 ]
echo "passed: there is a backup, and the accounting log has their exit status"
