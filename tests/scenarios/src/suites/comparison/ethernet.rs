// SPDX-License-Identifier: GPL-2.0

//! The comparison's work on an Ethernet port. A driver sets its filters in the background, so each
//! step makes one change, and waits for the kernel's workers.

use super::Transcript;
use crate::lan::{self, CONNECTX2, IPV4, LINK_LOCAL, PRO, VPI};
use crate::session::Session;
use crate::suites::client;
use anyhow::Result;
use vm::{Driver, KernelChoice};

const SEND_FRAMES: &str = include_str!("../../../guest/send-frames");

/// The name of each step that changes a setting, and its command.
const SETTINGS: [(&str, &str); 21] = [
    ("join", "ip maddress add 01:00:5e:01:02:03 dev lan0"),
    (
        "second-mac",
        "bridge fdb add 02:00:00:00:00:77 dev lan0 self",
    ),
    ("all-multicast", "ip link set lan0 allmulticast on"),
    ("some-multicast", "ip link set lan0 allmulticast off"),
    ("promiscuous", "ip link set lan0 promisc on"),
    ("not-promiscuous", "ip link set lan0 promisc off"),
    ("one-mac", "bridge fdb del 02:00:00:00:00:77 dev lan0 self"),
    ("leave", "ip maddress del 01:00:5e:01:02:03 dev lan0"),
    ("no-vlan", "ip link delete vlan100"),
    ("new-mac", "ip link set lan0 address 02:00:00:00:00:55"),
    ("pause", "ethtool -A lan0 rx off tx on"),
    ("pfc", "dcb pfc set dev lan0 prio-pfc 3:on 6:on"),
    ("no-pfc", "ethtool -A lan0 rx on tx off"),
    (
        "moderation",
        "ethtool -C lan0 adaptive-rx off rx-usecs 21 rx-frames 22 tx-usecs 23 tx-frames 24",
    ),
    ("module", "ethtool -m lan0; ethtool lan0; ethtool -S lan0"),
    ("restart-rings", "ethtool -G lan0 rx 256 tx 512"),
    ("restart-tags", "ethtool -K lan0 rxvlan off"),
    (
        "restart-stamps",
        "ethtool -T lan0 | grep hardware-receive || exit 0; hwstamp_ctl -i lan0 -t 1 -r 1",
    ),
    ("restart-channels", "ethtool -L lan0 rx 1 tx 1"),
    ("restart-mtu", "ip link set lan0 mtu 9000"),
    ("no-address", "ip address flush dev lan0"),
];

/// Waits until no worker of the kernel's runs or waits for the card, twice in a row.
fn settle(t: &mut Session<'_>) -> Result<()> {
    t.busybox(
        r"for _ in 1 2; do
            while grep -qsE '\(kworker.*\) [RD]' /proc/[0-9]*/stat; do sleep 0.05; done
        done",
    )
    .map(drop)
}

impl Transcript {
    fn settled(
        &mut self,
        t: &mut Session<'_>,
        name: &str,
        work: impl FnOnce(&mut Session<'_>) -> Result<()>,
    ) -> Result<()> {
        self.step(t, name, |t| work(t).and_then(|()| settle(t)))
    }

    fn setting(&mut self, t: &mut Session<'_>, name: &str, script: &str) -> Result<()> {
        self.settled(t, name, |t| t.sh(script).map(drop))
    }
}

/// Binds the card. With IPv6, its interface would send frames at times of its own.
pub fn probe(t: &mut Session<'_>, card: usize) -> Result<()> {
    t.busybox("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6")?;
    t.bind(t.driver, card, "")?;
    settle(t)
}

fn roce(t: &mut Session<'_>, transcript: &mut Transcript, name: &str) -> Result<()> {
    let module = client::build(&KernelChoice::Stock, "test_requests")?;
    let (pci, device) = (t.pci(transcript.card), t.device(transcript.card)?);
    let mac = t.busybox("tr -d ':\n' </sys/class/net/lan0/address")?;
    let tagged = "ffff:0a00:6401$";
    let gids: &[_] = match name {
        PRO => &[
            ("v2", 2, IPV4),
            ("v2-ipv6", 2, LINK_LOCAL),
            ("v2-vlan", 2, tagged),
            ("v1", 1, IPV4),
        ],
        _ => &[("v1", 1, IPV4), ("v1-vlan", 1, tagged)],
    };
    for (nth, &(label, version, kind)) in gids.iter().enumerate() {
        let index = lan::gid_index(t, &pci, version, kind)?;
        let parameters = format!("gid_index={index} mac=0x{mac}");
        let special = format!("{parameters} special=1");
        transcript.kernel_step(t, &format!("special-{label}"), &module, &special)?;
        let verbs_test = |case| format!("verbs-test {case} --device {device} --gid-index {index}");
        // Without IPv6 the kernel cannot find a MAC address for that kind of GID.
        if (version, kind) != (2, LINK_LOCAL) {
            let step = format!("every-attribute-{label}");
            transcript.setting(t, &step, &verbs_test("every-attribute"))?;
        }
        if nth == 0 {
            for case in ["every-object", "cq-resize", "raw-send"] {
                transcript.setting(t, case, &verbs_test(case))?;
            }
        }
        if nth == 0 || kind == tagged {
            transcript.kernel_step(t, &format!("requests-{label}"), &module, &parameters)?;
        }
    }
    Ok(())
}

/// The guest's last card sends the frames, always on the C driver.
fn receive(t: &mut Session<'_>, transcript: &mut Transcript, name: &str) -> Result<()> {
    let sender = t.guest.cards().len() - 1;
    t.bind(Driver::C, sender, "")?;
    lan::up(t, (sender, 1), "lan1", &[])?;
    transcript.setting(t, "listen", "ip link set lan0 promisc on")?;
    let received = transcript.settled(t, name, |t| t.script(SEND_FRAMES, &["lan1"]).map(drop));
    match t.driver {
        Driver::C => t.unbind(sender),
        _ => t.unload(Driver::C, sender),
    }
    .and(received)
}

fn change_types(t: &mut Session<'_>, transcript: &mut Transcript) -> Result<()> {
    let pci = t.pci(transcript.card);
    for kind in ["ib", "auto", "eth"] {
        let script = format!("echo {kind} >{pci}/mlx4_port2");
        transcript.setting(t, &format!("type-{kind}"), &script)?;
    }
    Ok(())
}

pub fn work(t: &mut Session<'_>, transcript: &mut Transcript, name: &str) -> Result<()> {
    let (card, port) = (transcript.card, if name == VPI { 2 } else { 1 });
    if name == VPI {
        change_types(t, transcript)?;
    }
    transcript.settled(t, "up", |t| {
        lan::up(t, (card, port), "lan0", &[])?;
        // Adaptive moderation makes its first choice after a quarter of a second.
        t.busybox("sleep 0.6")?;
        // With BlueFlame, which our driver does not use, a WQE has its QPN in place of a tag.
        match t.driver {
            Driver::C => t
                .sh("ethtool --set-priv-flags lan0 blueflame off")
                .map(drop),
            _ => Ok(()),
        }
    })?;
    // The neighbours are those that `every-attribute` connects to.
    let neighbour = "lladdr 02:11:22:33:44:55 dev";
    let address = format!(
        "ip address add 10.0.0.1/24 dev lan0; ip neighbour add 10.0.0.129 {neighbour} lan0"
    );
    transcript.setting(t, "address", &address)?;
    let vlan = format!(
        "{}; ip neighbour add 10.0.100.129 {neighbour} vlan100",
        lan::add_vlan(100, 1)
    );
    transcript.setting(t, "vlan", &vlan)?;
    if ![CONNECTX2, VPI].contains(&name) {
        roce(t, transcript, name)?;
    }
    for (step, link) in [("frames", "lan0"), ("frames-tagged", "vlan100")] {
        transcript.settled(t, step, |t| t.script(SEND_FRAMES, &[link]).map(drop))?;
    }
    for (step, script) in SETTINGS {
        transcript.setting(t, step, script)?;
    }
    receive(t, transcript, "frames-received")?;
    transcript.setting(t, "down", "ip link set lan0 down")
}
