#!/bin/sh -e
# unshare -rm read_only.sh FOLDER COMMAND...: runs the command with only FOLDER on its PATH, and only $TMPDIR to write in.
mount -t tmpfs tmp "$TMPDIR"
for folder in / "$HOME" "$PWD" /tmp /var/tmp /dev/shm; do
    mount -o remount,bind,ro "$(findmnt --first-only -no TARGET --target "$folder")"
    if [ -w "$folder" ]; then exit 99; fi
done
PATH=$1
shift
exec "$@"
