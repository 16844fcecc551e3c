#!/bin/sh
# Open MPI 5's launcher stays on the loopback interface only if there is no other, so it gets a network of its own.
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$0" "$@"' "$OPENMPI5_LAUNCHER" "$@"
