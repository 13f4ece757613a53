# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What "make run" shows. It runs in a guest with two ConnectX-3 cards.
set -e

show() {
	printf '\n$ %s\n' "$*"
	"$@"
}

echo "Linux $(uname -r), with two modelled cards. Their drivers:"
for device in /sys/class/infiniband/*; do
	echo "  ${device##*/}: $(basename "$(readlink "$device/device/driver")")"
done

ibv_rc_pingpong -d mlx4_1 -n 100 -c -e >/tmp/server &
until [[ $(ss -Hlt 'sport = 18515') ]]; do
	kill -0 $!
	sleep 0.1
done
show ibv_rc_pingpong -d mlx4_0 -n 100 -c -e 127.0.0.1
wait $!
# Only the server checks the data, and it succeeds either way.
if grep "invalid data" /tmp/server; then exit 1; fi

show ibv_devinfo -v -d mlx4_0
show hca-clock -d mlx4_0
