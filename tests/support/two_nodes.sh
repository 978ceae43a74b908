#!/usr/bin/env bash
# Runs a command on the head of a Ray cluster of two nodes: network namespaces that are joined only to each other, and
# have no default route. It needs root, or user namespaces, and iproute2. Every process ends with the command.
set -euo pipefail
if [ "${1:-}" != --inside ]; then
    exec unshare --map-root-user --net --pid --mount-proc --fork --kill-child "$0" --inside "$@"
fi
shift
real_home=$HOME
home=$(mktemp -d /tmp/ray-XXXX)
trap 'rm -rf "$home"' EXIT
echo '{}' >"$home/ray_bootstrap_config.yaml" # or the head would ask the cloud metadata addresses where it is
export HF_HOME=${HF_HOME:-$real_home/.cache/huggingface} XDG_CACHE_HOME=${XDG_CACHE_HOME:-$real_home/.cache} HOME=$home
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 GLOO_SOCKET_IFNAME=wire RAY_worker_niceness=0
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(head -c 16 /dev/urandom | od -An -tx1 | tr -d ' \n')

unshare --net sleep infinity &
other=$!
until [ "$(readlink "/proc/$other/ns/net")" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
there() { nsenter --net="/proc/$other/ns/net" "$@"; }
ip link add wire type veth peer name wire netns "$other"
ip link set lo up && ip address add 10.77.0.1/24 dev wire && ip link set wire up
there sh -c 'ip link set lo up && ip address add 10.77.0.2/24 dev wire && ip link set wire up'

options=(--num-cpus 0 --object-store-memory 200000000 --disable-usage-stats)
ray start --head --node-ip-address 10.77.0.1 --port 6379 --include-dashboard false --temp-dir "$home" "${options[@]}" >/dev/null
there ray start --address 10.77.0.1:6379 --node-ip-address 10.77.0.2 "${options[@]}" >/dev/null
"$@"
