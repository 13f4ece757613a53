# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Paths and helpers that every script shares.

# shellcheck disable=SC2034 # Read by the scripts that source this file.
{
	SUITE=trixie
	KERNEL_SERIES=7.3
	TOP=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
	BUILD=$TOP/build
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

# logged LOG COMMAND...: runs a long COMMAND with its output in LOG. Shows the
# latest line twice a minute, and the end of the log if COMMAND fails.
logged() {
	local log=$1 ticker status=0
	shift
	mkdir -p "$(dirname "$log")"
	(
		start=$SECONDS
		while sleep 1 && kill -0 $$; do
			(((SECONDS - start) % 30)) ||
				say "  $((SECONDS - start)) s: $(tail -n 1 "$log" | cut -c1-100)"
		done
	) >/dev/null 9>&- &
	ticker=$!
	"$@" >"$log" 2>&1 </dev/null || status=$?
	kill "$ticker"
	wait "$ticker" || true
	if ((status)); then
		tail -n 25 "$log" >&2
		die "that step failed; its log is $log"
	fi
}
