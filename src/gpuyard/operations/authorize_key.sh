#!/bin/sh
# Runs on a node, as root, before each SSH connection: authorize_key.sh USER KEY SECONDS FOLDER.
# It lets KEY log in as USER for the next SECONDS, tells the agent through FOLDER, and prints the node's host keys.
set -eu

user=$1 key=$2 seconds=$3
root=${GPUYARD_ROOT:-}
folder=$root$4

fail() {
    echo "$1" >&2
    exit 1
}

getent passwd "$user" >/dev/null ||
    fail "it has no user $user yet, so it is still booting or its boot failed. See 'gpuyard status', or use 'shell --admin'."
grep -hs '' "$root"/etc/ssh/ssh_host_*_key.pub ||
    fail "its image has no OpenSSH server. Install one in the image, or in the pool's setup script."

# The node's own clock and time zone decide, because sshd compares with those. Session Manager connects from loopback.
now=$(date +%s)
ends=$((now + seconds))
line="expiry-time=\"$(date -d "@$ends" +%Y%m%d%H%M%S)\",from=\"127.0.0.1,::1\" $key gpuyard-until $ends"

# As the user, so that root follows no link in the user's folder. The lock is for connections that begin together.
runuser -u "$user" -- sh -eus "$line" "$now" <<'END'
umask 077
mkdir -p "$HOME/.ssh"
cd "$HOME/.ssh"
exec 9>gpuyard.lock
flock 9
touch authorized_keys
awk -v now="$2" 'NF < 2 || $(NF - 1) != "gpuyard-until" || $NF >= now' authorized_keys >gpuyard.partial
echo "$1" >>gpuyard.partial
mv gpuyard.partial authorized_keys
END

mkdir -p "$folder"
chmod 1777 "$folder"
touch "$folder/opened"
