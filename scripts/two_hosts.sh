#!/bin/bash
# Runs torchrun on two hosts of two ranks each, which are network namespaces joined by a veth pair. Needs root.
#
#     scripts/two_hosts.sh -m crossrank perf all_reduce
#     scripts/two_hosts.sh -m crossrank generate MODEL --prompt "Hello"
set -eu
trap 'ip netns delete "crossrank-$$-0"; ip netns delete "crossrank-$$-1"' EXIT
ip netns add "crossrank-$$-0"
ip netns add "crossrank-$$-1"
ip link add wire netns "crossrank-$$-0" type veth peer name wire netns "crossrank-$$-1"
agents=()
for host in 0 1; do
    ip -n "crossrank-$$-$host" address add "192.0.2.$((host + 1))/24" dev wire
    ip -n "crossrank-$$-$host" link set wire up
    ip -n "crossrank-$$-$host" link set lo up
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} ip netns exec "crossrank-$$-$host" \
        "${PYTHON:-python}" -m torch.distributed.run --nnodes 2 --node-rank $host --nproc-per-node 2 \
        --master-addr 192.0.2.1 --master-port 29500 "$@" &
    agents+=($!)
done
trap 'kill "${agents[@]}"' INT TERM
status=0
for agent in "${agents[@]}"; do wait "$agent" || status=$?; done
exit $status
