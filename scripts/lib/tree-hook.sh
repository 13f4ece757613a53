#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Runs inside a new tool tree: adds QEMU and the stock kernel from backports.
set -euo pipefail
backports=$1-backports series=$2
export DEBIAN_FRONTEND=noninteractive

has() { apt-cache show "$1=$2" 2>/dev/null | grep '^Package:' >/dev/null; }

install_qemu() { apt-get install --yes --no-install-recommends "qemu-system-x86/$backports" -t "$backports"; }

if [[ $series == none ]]; then
	install_qemu
	# A guest mounts its modules here.
	mkdir -p /usr/lib/modules
	exit
fi

# Source, headers, modules and image must be of one Debian version.
while read -r version; do
	for headers in $(apt-cache pkgnames "linux-headers-$series" | grep -E '[0-9]-amd64$'); do
		release=${headers#linux-headers-}
		wanted=()
		for name in "linux-source-$series" linux-{headers,modules,binary-unsigned}-"$release"; do
			has "$name" "$version" || continue 2
			wanted+=("$name=$version")
		done
		mkdir /tmp/debs
		cd /tmp/debs
		apt-get download "${wanted[@]}"
		for deb in *.deb; do
			dpkg-deb --fsys-tarfile "$deb" | tar -C / -x --keep-directory-symlink
		done &
		install_qemu
		wait $!
		rm -r /tmp/debs
		depmod "$release"
		exit
	done
done < <(apt-cache madison "linux-source-$series" | awk '{ print $3 }' | sort -rV)

echo "$backports no longer has Linux $series; set KERNEL_SRC to its source" >&2
exit 1
