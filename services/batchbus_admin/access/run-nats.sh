#!/bin/sh
# run-nats.sh STORE [-n NAME] [OPTION...]: runs nats-server with the configuration in this folder. Restart it whenever it
# exits. Each server of a cluster needs a name of its own, which never changes. The default is the host's.
#
# After a write that fails, on a full disk or a failing one, the server stores nothing more until it is restarted. So it is
# stopped then, and it is started only when there is room and its newest files can be synced.
set -eu
mkdir -p "$1"
store=$(cd "$1" && pwd)
shift
name=$(uname -n)
[ "${1:-}" != -n ] || { name=$2; shift 2; }
quoted() { printf '"%s"' "$(printf %s "$1" | sed 's/["\\]/\\&/g')"; }
export BATCHBUS_SERVER_NAME="$(quoted "$name")" BATCHBUS_SERVER_STORE="$(quoted "$store")"
cd "$(dirname "$0")"

has_room() { [ "$(df -Pk "$store" | awk 'NR == 2 { print $4 }')" -ge 16384 ]; }
# What a failed sync left in memory would pass for stored. To write it over itself gets it to the disk, or shows the fault.
syncs() {
  find "$store/jetstream" -type d -name msgs 2>/dev/null | while IFS= read -r folder; do
    newest=$(ls -t "$folder" | grep '\.blk$' | head -n 1)
    [ -z "$newest" ] || dd if="$folder/$newest" of="$folder/$newest" bs=1M conv=notrunc,fsync 2>/dev/null || exit 1
  done
}
trap 'exit 0' TERM
has_room || echo "waiting for room on the disk of $store" >&2 || true
until has_room; do sleep 1; done
syncs || {
  echo "waiting for the disk of $store, which cannot be written" >&2 || true
  until syncs; do sleep 1; done
}
trap - TERM

folder=$(mktemp -d /dev/shm/batchbus.XXXXXX 2>/dev/null || mktemp -d)
mkfifo "$folder/log"
{
  set +e
  rm -r "$folder"
  while IFS= read -r line; do
    printf '%s\n' "$line" >&2
    case $line in
      *" - cid:"*) ;; # A client's own words.
      *"no space left"* | *"disk quota exceeded"* | *"will be DISABLED"* | *"ritical write error"*) kill $$ ;;
    esac
  done
} <"$folder/log" &
exec "${BATCHBUS_NATS_SERVER:-nats-server}" --config server.conf "$@" 2>"$folder/log"
