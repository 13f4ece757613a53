# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Paths and helpers that every script shares.

# shellcheck disable=SC2034 # Read by the scripts that source this file.
{
	SUITE=trixie
	KERNEL_SERIES=7.3
	VERSION=0.1.0
	TOP=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
	KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg
	BUILD=$TOP/build
	PLAIN_TOP=/rhca-source
	PLAIN_CACHE=/rhca-cache
	CACHE=$(realpath -m "${RHCA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rhca}")
}

say() { printf 'rhca: %s\n' "$*" >&2; }

die() {
	say "$*"
	exit 1
}

# Prints a short hash of standard input.
digest() { sha256sum | cut -c1-12; }

# locked NAME COMMAND...: runs COMMAND while holding the cache's lock NAME.
locked() {
	local name=$1
	shift
	mkdir -p "$CACHE/locks"
	(
		if ! flock --nonblock 9; then
			say "waiting for another build ($name)"
			flock 9
		fi
		"$@"
	) 9>"$CACHE/locks/$name"
}

# progress LOG: shows the latest line of LOG twice a minute, until its input ends.
progress() {
	local start=$SECONDS
	while read -rt 30 || (($? > 128)); do
		say "  $((SECONDS - start)) s: $(tail -n 1 "$1" | cut -c1-100)"
	done
}

# logged LOG COMMAND...: runs a long COMMAND with its output in LOG, and shows
# the end of that if COMMAND fails.
logged() {
	local log=$1 ticker status
	shift
	mkdir -p "$(dirname "$log")"
	exec 8> >(progress "$log" >/dev/null 9>&-)
	ticker=$!
	# Testing the status with || would turn -e off within COMMAND.
	set +e
	(
		set -e
		"$@"
	) >"$log" 2>&1 </dev/null 8>&-
	status=$?
	set -e
	exec 8>&-
	wait "$ticker"
	if ((status)); then
		tail -n 25 "$log" >&2
		die "that step failed; its log is $log"
	fi
}

# kbuild_path PATH: prints a name for PATH that Kbuild can use. It takes no spaces
# and few signs, so the tool tree has the sources and the cache under plain names too.
kbuild_path() {
	local path=$1 plain='^[[:alnum:]_./+@-]+$'
	if [[ ! $path =~ $plain && ${RHCA_TREE:-/} != / ]]; then
		path=${path/#"$CACHE"/$PLAIN_CACHE}
		path=${path/#"$TOP"/$PLAIN_TOP}
	fi
	[[ $path =~ $plain ]] || die "the kernel's build system cannot use '$1'; move it to a path without spaces or signs"
	echo "$path"
}

# built_with_this_rustc KDIR: a module needs the very compiler that built its kernel.
built_with_this_rustc() {
	grep -qsxF "CONFIG_RUSTC_VERSION_TEXT=\"$("${RUSTC:-rustc}" --version 2>/dev/null)\"" "$1/.config"
}

# target_variables KDIR: prints what Kbuild must be told if that kernel is for arm64.
target_variables() {
	grep -qsx CONFIG_ARM64=y "$1/.config" || return 0
	if [[ $(uname -m) == aarch64 || -n ${CROSS_COMPILE:-} ]]; then
		echo ARCH=arm64
	else
		echo ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu-
	fi
}

# Prints the folder of the newest Debian kernel headers that are of our series.
debian_headers() {
	compgen -G "/usr/src/linux-headers-$KERNEL_SERIES.*[0-9]-amd64" | sort -V | tail -n 1 | grep .
}

# debian ARG...: runs mmdebstrap, for a small Debian that knows the backports.
debian() {
	local mode=root options
	((EUID == 0)) || mode=unshare
	# The host's settings for proxies and for archives that are snapshots.
	options=$(apt-config dump | grep -E '^Acquire::(https?::Proxy|Check-(Valid-Until|Date)) ' || true)
	mmdebstrap --mode=$mode --variant=apt --architectures=amd64 --dpkgopt=force-unsafe-io \
		--keyring="$KEYRING" --aptopt="${options:-Acquire::Retries 3;}" \
		--setup-hook="sed -i '1{p;s/ $SUITE / $SUITE-backports /}' \"\$1/etc/apt/sources.list\"" "$@"
}
