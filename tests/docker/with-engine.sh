#!/usr/bin/env bash
# Runs a command that needs Docker. An engine that answers is used as it is. Otherwise, as root on
# Debian, this starts Debian's engine in namespaces of its own, which end with the command. That
# engine has no network, so its base image is made here, with the wheels that the build needs.
set -euo pipefail
cd "$(dirname "$0")/../.."
kept=$PWD/.docker-engine

fetch_programs() {
    mkdir -p "$kept/debs"
    apt-get update -qq
    (cd "$kept/debs" && apt-get download -qq docker.io containerd runc tini debootstrap \
        iptables libip4tc2 libip6tc2 libxtables12 libmnl0 libnftnl11 libnfnetlink0 \
        libnetfilter-conntrack3)
    for package in "$kept"/debs/*.deb; do dpkg -x "$package" "$kept/programs"; done
    ln -sf xtables-legacy-multi "$kept/programs/usr/sbin/iptables"
    micromamba create --quiet --yes --prefix "$kept/compose" --channel conda-forge docker-compose
    touch "$kept/fetched"
}

make_base_image() {
    local root=$kept/root
    rm -rf --one-file-system "$root"
    DEBOOTSTRAP_DIR=$kept/programs/usr/share/debootstrap unshare --mount \
        "$kept/programs/usr/sbin/debootstrap" --variant=minbase \
        --include=python3,python3-venv,python-is-python3 bookworm "$root" > "$kept/debootstrap.log"
    rm "$root"/var/cache/apt/archives/*.deb
    python -m pip download --quiet --quiet --dest "$root/wheels" --constraint constraints.txt \
        --python-version 3.11 --only-binary :all: ".[tables,images]" hatchling
    tar --create --file "$kept/draft.tar" --directory "$root" .
    mv "$kept/draft.tar" "$kept/base.tar"
    rm -rf --one-file-system "$root"
}

run_with_engine() {
    local programs=$kept/programs libraries
    libraries=$(echo "$programs"/usr/lib/*-linux-gnu)
    export PATH=$programs/usr/bin:$programs/usr/sbin:$PATH
    export DOCKER_HOST=unix:///run/docker.sock DOCKER_CONFIG=/run/config
    export DOCKER_BUILDKIT=0 COMPOSE_BAKE=false
    mount -t tmpfs tmpfs /run
    ip link set dev lo up
    mkdir -p "$DOCKER_CONFIG/cli-plugins"
    ln -s "$kept/compose/bin/docker-compose" "$DOCKER_CONFIG/cli-plugins"
    echo '{"deprecated-key-path": "/run/key.json"}' > /run/daemon.json
    LD_LIBRARY_PATH=$libraries XTABLES_LIBDIR=$libraries/xtables dockerd \
        --config-file /run/daemon.json --data-root "$kept/data" --cgroup-parent /trisafed-engine \
        > "$kept/dockerd.log" 2>&1 &
    trap "kill $! && wait $!" EXIT
    until docker info &> /dev/null; do
        kill -0 $! 2> /dev/null || { trap - EXIT; tail "$kept/dockerd.log"; exit 1; }
        sleep 0.5
    done
    docker import --change "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels" \
        "$kept/base.tar" "$(awk '/^FROM/ { print $2; exit }' Dockerfile)"
    "$@"
}

# What the engine leaves outside its namespaces. The programs and the base image stay for next time.
clean_up() {
    rm -rf --one-file-system "$kept/data"
    find /sys/fs/cgroup/{,*/}trisafed-engine -depth -type d -delete 2> /dev/null || true
    rmdir /opt/containerd/{bin,lib,} 2> /dev/null || true
}

if [ "$1" = --inside ]; then
    run_with_engine "${@:2}"
elif docker info &> /dev/null; then
    "$@"
elif [ "$(id -u)" = 0 ] && command -v apt-get > /dev/null && command -v micromamba > /dev/null; then
    [ -e "$kept/fetched" ] || fetch_programs
    [ "$kept/base.tar" -nt constraints.txt ] || make_base_image
    trap clean_up EXIT
    unshare --net --mount --pid --mount-proc --kill-child tests/docker/with-engine.sh --inside "$@"
else
    echo "No Docker engine answers. Start one, or run this as root on Debian, with micromamba." >&2
    exit 1
fi
