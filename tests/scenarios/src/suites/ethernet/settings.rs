// SPDX-License-Identifier: GPL-2.0

//! What ethtool, dcb, udev and linuxptp see and set. The comparison checks the commands' bits.

use crate::check::{find, has, lacks};
use crate::lan::{self, counted, echo, ping, undoing, PEER};
use crate::session::Session;
use anyhow::{ensure, Result};

pub fn cable(t: &mut Session<'_>) -> Result<()> {
    let link = |t: &mut Session<'_>, state, detected, port| {
        t.sh(&format!("hcactl link 1 {state}"))?;
        t.until(&format!(
            "grep {port} {}/infiniband/*/ports/1/state && ethtool lan0 | grep 'detected: {detected}'",
            t.pci(0)
        ))
        .map(drop)
    };
    let pulled = |t: &mut Session<'_>| {
        link(t, "down", "no", "DOWN")?;
        let status = t.attempt(&format!("ping -c 1 -W 1 {PEER}"))?.status;
        ensure!(status != 0, "a ping crossed a pulled cable");
        Ok(())
    };
    undoing(t, pulled, |t| link(t, "up", "yes", "ACTIVE"))?;
    ping(t, PEER, 56)
}

pub fn identity(t: &mut Session<'_>) -> Result<()> {
    let firmware = t.sh(&format!("cat {}/infiniband/*/fw_ver", t.pci(0)))?;
    let text = t.sh("for option in '' -i -T -m; do ethtool $option lan0; done")?;
    has(
        &text,
        &[
            r"Speed: [1-9]\d+000Mb/s$",
            "Duplex: Full$",
            &format!("^firmware-version: {}", firmware.trim()),
            &format!("^bus-info: {}$", t.guest.pci_address(0)),
            r"hardware-transmit(?s:.*)hardware-receive(?s:.*)hardware-raw-clock",
            r"^(PTP Hardware Clock|Hardware timestamp provider index): \d",
            r"Identifier\s+: 0x\w\w \(Q?SFP",
        ],
    )
}

/// What must be the same under both drivers: udev's names, devlink's ports, and ethtool's defaults.
/// An RDMA device's number is left out: it tells how many cards the scenarios before have bound.
pub fn description(t: &mut Session<'_>, card: usize) -> Result<String> {
    let port = t.guest.cards()[card].ports;
    let read = |t: &mut Session<'_>| {
        lan::ensure_bound(t, card)?;
        lan::up(t, (card, port), "lan2", &[])?;
        let text = t.sh(&format!(
            "udevadm test-builtin net_id /sys/class/net/lan2 2>/dev/null | grep ID_NET_NAME
            devlink port show | grep {} | sed 's/ibdev mlx4_[0-9]*/ibdev mlx4_N/'
            (cd /sys/class/net/lan2; grep . address addr_assign_type dev_id dev_port speed duplex mtu)
            ethtool -m lan2; ethtool -T lan2 | grep -vE 'Clock|index'",
            t.guest.pci_address(card)
        ))?;
        has(&text, &[r"ID_NET_NAME_PATH=enp\d+s0(d1)?$"]).map(|()| text)
    };
    undoing(t, read, |t| t.unbind(card))
}

/// The number that ethtool shows for `name` under its current settings.
fn current(t: &mut Session<'_>, option: &str, name: &str) -> Result<u32> {
    let text = t.sh(&format!("ethtool {option} lan0"))?;
    Ok(find(&text, &format!(r"^Current(?s:.*?)^{name}:\s+(\d+)"))?.parse()?)
}

/// Sets the receive and send values of `option`, which must then be shown, and carry a file.
fn set_both(t: &mut Session<'_>, option: &str, wanted: [u32; 2]) -> Result<()> {
    let [rx, tx] = wanted;
    t.sh(&format!(
        "ethtool {} lan0 rx {rx} tx {tx}",
        option.to_uppercase()
    ))?;
    let shown = [current(t, option, "RX")?, current(t, option, "TX")?];
    ensure!(
        shown == wanted,
        "ethtool {option} shows {shown:?}, not {wanted:?}"
    );
    echo(t, PEER, 2)
}

/// The file takes the short rings round several times.
pub fn rings(t: &mut Session<'_>) -> Result<()> {
    let before = [current(t, "-g", "RX")?, current(t, "-g", "TX")?];
    undoing(
        t,
        |t| set_both(t, "-g", [256, 128]),
        |t| set_both(t, "-g", before),
    )
}

pub fn channels(t: &mut Session<'_>) -> Result<()> {
    let queue_pairs = t.stats(0)?.objects["qp"];
    let one_of_each = |t: &mut Session<'_>| {
        set_both(t, "-l", [1, 1])?;
        has(
            &t.sh("ls /sys/class/net/lan0/queues")?,
            &[r"\Arx-0\ntx-0\n\z"],
        )?;
        let left = t.stats(0)?.objects["qp"];
        ensure!(left < queue_pairs, "the card still has {left} QPs");
        Ok(())
    };
    undoing(t, one_of_each, |t| set_both(t, "-l", [2, 2]))
}

/// A lone frame waits for the timer, so a ping shows the setting.
pub fn moderation(t: &mut Session<'_>) -> Result<()> {
    let set = |t: &mut Session<'_>, microseconds: u32, frames: u32| {
        let text = t.sh(&format!(
            "ethtool -C lan0 adaptive-rx off rx-usecs {microseconds} rx-frames {frames}; ethtool -c lan0"
        ))?;
        let shown = [
            format!(r"^rx-usecs:\s+{microseconds}$"),
            format!(r"^rx-frames:\s+{frames}$"),
        ];
        has(&text, &[&shown[0], &shown[1]])
    };
    let delayed = |t: &mut Session<'_>| {
        set(t, 60_000, 100)?;
        let text = t.sh(&format!("ping -q -c 3 -i 0.3 -w 60 {PEER}"))?;
        let longest: f64 = find(&text, r"= [\d.]+/[\d.]+/([\d.]+)/")?.parse()?;
        ensure!(longest >= 60.0, "no answer was held back:\n{text}");
        Ok(())
    };
    undoing(t, delayed, |t| set(t, 16, 44))
}

/// A port has either pause frames or PFC, and each setting turns the other off.
pub fn pause(t: &mut Session<'_>) -> Result<()> {
    for (change, rx, tx, priority) in [
        ("ethtool -A lan0 rx off tx on", "off", "on", "off"),
        ("dcb pfc set dev lan0 prio-pfc 3:on", "off", "off", "on"),
        ("ethtool -A lan0 rx on tx on", "on", "on", "off"),
    ] {
        let before = t.stats(0)?.commands["SET_PORT"];
        has(
            &t.sh(&format!("{change}; ethtool -a lan0; dcb pfc show dev lan0"))?,
            &[
                &format!(r"^RX:\s+{rx}\nTX:\s+{tx}$"),
                &format!("2:off 3:{priority} 4:off"),
            ],
        )?;
        ensure!(
            t.stats(0)?.commands["SET_PORT"] > before,
            "`{change}` sent nothing"
        );
    }
    ping(t, PEER, 56)
}

/// A value that the card cannot take is refused, and the interface goes on.
pub fn refusals(t: &mut Session<'_>) -> Result<()> {
    for change in [
        "ip link set lan0 mtu 20000",
        "ip link set lan0 address 01:00:00:00:00:01",
        "ethtool -G lan0 rx 1000000",
        "ethtool -G lan0 tx 0",
        "ethtool -L lan0 rx 0",
        "ethtool -L lan0 tx 1000",
        "ethtool -C lan0 tx-usecs 65536",
        "ethtool -C lan0 tx-frames 65536",
        "ethtool -A lan0 autoneg on",
    ] {
        ensure!(t.attempt(change)?.status != 0, "`{change}` was accepted");
    }
    ping(t, PEER, 1472)
}

/// The card stops sending. The datagrams fill a queue, the kernel's watchdog notices, and the
/// driver makes its rings anew without resetting the card.
pub fn time_out(t: &mut Session<'_>) -> Result<()> {
    ping(t, PEER, 56)?;
    let resets = t.stats(0)?.resets;
    let counts = counted(t, "lan0", |t| {
        t.until_logged("NETDEV WATCHDOG", |t| {
            t.guest.model.fault(0, "stall-sends")?;
            t.sh(&format!(
                "for _ in {{1..1200}}; do printf %1000s >/dev/udp/{PEER}/9; done"
            ))
            .map(drop)
        })?;
        ping(t, PEER, 1472)?;
        echo(t, PEER, 1)
    })?;
    counts.expect("tx_timeout", 1..)?;
    ensure!(t.stats(0)?.resets == resets, "the card was reset");
    Ok(())
}

/// The seconds by which the interface's clock is behind the system's.
fn clock_lag(t: &mut Session<'_>, before: &str) -> Result<f64> {
    let text = t.sh(&format!("phc_ctl -q lan0 -- {before} cmp"))?;
    Ok(find(
        &text,
        r"offset from CLOCK_REALTIME is (?:approximately )?(-?\d+)",
    )?
    .parse::<f64>()?
        / 1e9)
}

/// The clock can be set and stepped, and runs at the rate that it is given.
pub fn ptp_clock(t: &mut Session<'_>) -> Result<()> {
    let lag = clock_lag(t, "freq 0 set adj -100")?;
    ensure!(
        (99.0..101.0).contains(&lag),
        "the clock lags by {lag} s, not 100"
    );
    // A tenth faster, for at least two seconds.
    let gained = lag - clock_lag(t, "freq 100000000 wait 2 freq 0")?;
    ensure!((0.1..1.0).contains(&gained), "the clock gained {gained} s");
    Ok(())
}

/// ptp4l steps our clock to the peer's, which is 10 s ahead, and keeps it within 10 ms.
pub fn ptp(t: &mut Session<'_>) -> Result<()> {
    const PTP4L: &str = "ptp4l -i lan0 -H -m -q --tx_timestamp_timeout 10000 --logSyncInterval -3 \
        --logMinDelayReqInterval -3 --logAnnounceInterval -2 --summary_interval -3";
    // Each guest's system clock has started from a whole second, so the host's time sets both.
    let set = |t: &mut Session<'_>, ahead: f64| {
        let now = std::time::UNIX_EPOCH.elapsed()?.as_secs_f64();
        clock_lag(t, &format!("freq 0 set {}", now + ahead))
    };
    set(t.peer(), 10.0)?;
    let before = set(t, 0.0)?;
    t.peer().spawn(&format!("exec {PTP4L} --serverOnly 1"));
    let client = t.spawn(&format!(
        "exec {PTP4L} -s --announceReceiptTimeout 200 >/tmp/ptp"
    ));
    let synchronised = |t: &mut Session<'_>| {
        let log = t.until("(($(grep -cs ' s2 ' /tmp/ptp) >= 16)) && cat /tmp/ptp")?;
        lacks(&log, "FAULT|timed out|without timestamp")?;
        let offset = |line| {
            Some(
                find(line, r"master offset +(-?\d+)")
                    .ok()?
                    .parse::<f64>()
                    .ok()?
                    / 1e9,
            )
        };
        let offsets = Vec::from_iter(log.lines().filter_map(offset));
        let moved = clock_lag(t, "")? - before;
        ensure!(
            (-15.0..-5.0).contains(&offsets[0])
                && (moved - offsets[0]).abs() < 0.5
                && offsets
                    .iter()
                    .rev()
                    .take(8)
                    .all(|offset| offset.abs() < 0.01),
            "the clock moved by {moved} s:\n{log}"
        );
        Ok(())
    };
    undoing(t, synchronised, |t| {
        client.kill();
        t.guest.wait(&client)?;
        lan::on_both(
            t,
            "hwstamp_ctl -i lan0 -t 0 -r 0; ethtool -K lan0 rxvlan on",
        )
    })?;
    ping(t, PEER, 56)
}
