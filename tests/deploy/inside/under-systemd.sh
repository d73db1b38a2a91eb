# Runs every unit, on a machine that has just booted with batchbus installed. The first command to fail ends it.
set -eux
export PATH=/opt/batchbus/bin:$PATH BATCHBUS_TIMEOUT=120
until_() { tries=0; until "$@" >/dev/null 2>&1; do [ $((tries += 1)) -lt 240 ]; sleep 0.5; done; }
as_ann() { (cd /home/ann && setpriv --reuid=ann --regid=ann --clear-groups "$@"); }

# A job must keep its process, its group and its exit status through a restart of the unit.
outlives() {
  rm -f /home/ann/pid /home/ann/go
  job=$(as_ann qsub -l mem=100mb -d . -- /bin/sh -c 'echo $$ >pid; until [ -e go ]; do sleep 0.2; done; exit 7')
  until_ test -s /home/ann/pid
  before=$(systemctl show --value -p MainPID "$1")
  systemctl restart "$1"
  [ "$(systemctl show --value -p MainPID "$1")" != "$before" ]
  grep batchbus-jobs.service/batchbus-job "/proc/$(cat /home/ann/pid)/cgroup"
  touch /home/ann/go
  until_ sh -c "qstat -xf $job | grep 'Exit_status = 7'"
  echo "passed: a job outlives $1"
}

useradd --create-home ann
mkdir -m 700 /etc/batchbus
BATCHBUS_DIR=/var/lib/batchbus batchbus init --server 127.0.0.1
BATCHBUS_DIR=/var/lib/batchbus batchbus credentials issue node n1 --offline --out /etc/batchbus/node.json
cp /var/lib/batchbus/credentials/* /etc/batchbus/
units="batchbus-nats batchbus-gate batchbus-agent $(printf 'batchbus-core@%s ' router planner negotiator aggregator)"
systemctl start $units
until_ test -S /run/batchbus/gate.sock
outlives batchbus-agent
systemctl reload batchbus-nats
systemctl start batchbus-daily
test -s /var/lib/batchbus-backups/*.backup
grep ';E;' /var/log/batchbus/*
echo "passed: the daily backup and accounting log"
systemctl stop $units batchbus-jobs

rm -r /var/lib/batchbus /run/batchbus
echo LISTEN=127.0.0.1 >/etc/batchbus/environment
systemctl start batchbus-head
until_ test -S /run/batchbus/gate.sock
outlives batchbus-head
