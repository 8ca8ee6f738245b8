#!/usr/bin/env bash
# Serve one model from two test hosts, and kill a rank on each in turn: first with a rank and only its own shard
# on each host, then with a stage of two ranks on each, and last with a replica on each.
# The hosts are network namespaces joined by one link, so this needs root and iproute2.
#
#     tests/manual/two_hosts.sh [MODEL]
set -euo pipefail
engine=${ENGINE:-$(dirname "$(realpath "$0")")/../../.venv/bin/tp-engine}
work=$(mktemp -d)
trap 'ip netns del tp-alpha; ip netns del tp-beta; rm -rf "$work"' EXIT
cd "$work"

"$engine" convert --model_dir "${1:-HuggingFaceTB/SmolLM2-135M-Instruct}" --output_dir whole --tp_size 2
mkdir checkpoint
cp -rl whole alpha && rm alpha/rank1.safetensors
cp -rl whole beta && rm beta/rank0.safetensors

ip netns add tp-alpha && ip netns add tp-beta
ip link add link0 netns tp-alpha type veth peer name link0 netns tp-beta
number=0
for host in alpha beta; do
    number=$((number + 1))
    ip -n "tp-$host" addr add "10.77.0.$number/24" dev link0
    ip -n "tp-$host" link set link0 up
    ip -n "tp-$host" link set lo up
    echo "10.77.0.$number $host" >>addresses
    echo "$host slots=1" >>one_slot
    echo "$host slots=2" >>two_slots
done
echo "127.0.0.1 localhost" >>addresses

# Stands in for ssh: runs a command on a host, which has a name and a checkpoint folder of its own.
cat >on <<EOF
#!/bin/sh
host=\$1; shift
exec ip netns exec "tp-\$host" unshare --uts --mount sh -c "hostname \$host
    mount --bind $work/addresses /etc/hosts; mount --bind $work/\$host $work/checkpoint; cd $work; \$*"
EOF
chmod +x on

for topic in Paris "the moon" "binary search"; do
    echo "{\"prompt\": \"Some facts about $topic:\", \"max_new_tokens\": 40, \"temperature\": 0.8, \"seed\": 1}"
done >requests.jsonl
flags="--device cpu --speculative none --temperature 0 --input requests.jsonl"
"$engine" generate --model whole $flags --output one_host.jsonl

# Each result ends with a description of its run, which names the model's path.
results() { sed 's/, "run": .*//' "$1"; }

# The first argument is a rank on beta, and the others are more flags.
check_two_hosts() {
    local far_rank=$1; shift
    local where=rank=$far_rank
    if [[ $* == *dp_size* ]]; then where+=,replica=1; fi
    OMP_NUM_THREADS=1 ./on alpha "$engine generate $flags $* --output two_hosts.jsonl --overwrite --stats stats.json \
        --mpirun_args '--prtemca plm_ssh_agent $work/on -x OMP_NUM_THREADS --mca mpi_yield_when_idle 1' \
        --inject_fault kind=error,$where,step=5 \
        --inject_fault kind=kill,$where,step=10 --inject_fault kind=kill,rank=0,step=25"
    diff <(results one_host.jsonl) <(results two_hosts.jsonl)
    grep '"ranks_lost": 2' stats.json
    sleep 3
    test -z "$(ip netns pids tp-alpha)$(ip netns pids tp-beta)"
}
check_two_hosts 1 --model "$work/checkpoint" --hostfile one_slot
check_two_hosts 3 --model "$work/whole" --hostfile two_slots --pp_size 2
check_two_hosts 1 --model "$work/whole" --hostfile two_slots --dp_size 2 --spare_world
echo "With stages, with replicas and with neither, two hosts gave the same results as one, outlived two lost ranks, and left no process."
