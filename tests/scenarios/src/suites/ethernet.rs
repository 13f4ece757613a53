// SPDX-License-Identifier: GPL-2.0

//! Two guests on an Ethernet switch. The first has the driver under test, and its peer is on the C
//! driver. Each calls its first card's interface `lan0`.

mod filters;
mod settings;
mod traffic;

use crate::differences::same;
use crate::lan::{self, CONNECTX2, CONNECTX3, PRO, VPI};
use crate::session::Session;
use crate::suite::{Machine, Suite, Tier};
use anyhow::Result;

const CARDS: [&str; 6] = [CONNECTX3, CONNECTX3, CONNECTX2, PRO, VPI, "connectx5"];
/// The bond's other card.
const SECOND: usize = 1;
const MLX5: usize = 5;

type Body = fn(&mut Session<'_>) -> Result<()>;

const ON_CONNECTX3: [(&str, Tier, Body); 24] = [
    ("ping", Tier::Always, traffic::pings),
    ("iperf3-1500", Tier::OneIn(2), |t| traffic::iperf(t, 1500)),
    ("iperf3-9000", Tier::OneIn(2), |t| traffic::iperf(t, 9000)),
    ("offloads", Tier::Always, traffic::offloads),
    ("file", Tier::OneIn(4), traffic::file),
    ("queues", Tier::Always, traffic::queues),
    ("statistics", Tier::Always, traffic::statistics),
    ("raw-qp", Tier::Always, traffic::raw_qp),
    ("vlan", Tier::Always, filters::vlan),
    ("unicast", Tier::Always, |t| filters::unicast(t, "lan0")),
    ("multicast", Tier::Always, |t| filters::multicast(t, "lan0")),
    ("new-address", Tier::OneIn(3), filters::new_address),
    ("bridge", Tier::OneIn(3), filters::bridge),
    ("bond", Tier::OneIn(3), filters::bond),
    ("cable", Tier::Always, settings::cable),
    ("identity", Tier::Always, settings::identity),
    ("rings", Tier::Always, settings::rings),
    ("channels", Tier::Always, settings::channels),
    ("moderation", Tier::OneIn(3), settings::moderation),
    ("pause", Tier::Always, settings::pause),
    ("refusals", Tier::OneIn(3), settings::refusals),
    ("transmit-time-out", Tier::OneIn(4), settings::time_out),
    ("ptp", Tier::OneIn(2), settings::ptp),
    ("ptp-clock", Tier::OneIn(3), settings::ptp_clock),
];

fn connected(
    body: impl Fn(&mut Session<'_>) -> Result<()>,
) -> impl Fn(&mut Session<'_>) -> Result<()> {
    move |t| lan::connect(t, 1).and_then(|()| body(t))
}

pub fn suite() -> Suite {
    let machine = Machine {
        cpus_with_peer: 2,
        ..lan::machine(&CARDS, Some(CONNECTX3))
    };
    let mut suite = Suite::in_guest("ethernet", machine);
    for (name, tier, body) in ON_CONNECTX3 {
        suite
            .add(format!("{name}/{CONNECTX3}"), connected(body))
            .tier(tier)
            .minutes(4);
    }
    // `mlx4_en` trusts the length.
    suite
        .add(
            format!("wrong-length/{CONNECTX3}"),
            connected(traffic::wrong_length),
        )
        .rust_only();
    for (card, name, port) in [(2, CONNECTX2, 1), (3, PRO, 1), (4, VPI, 2)] {
        // ConnectX-2 is the card with A0 steering.
        let body = move |t: &mut Session<'_>| traffic::other_card(t, (card, port));
        suite
            .add(format!("tcp/{name}"), connected(body))
            .tier(Tier::core_or_one_in(name == CONNECTX2, 4));
    }
    suite
        .add(
            format!("filters/{CONNECTX2}"),
            connected(|t| filters::without_b0(t, 2)),
        )
        .tier(Tier::OneIn(3));
    for (card, name) in [(SECOND, CONNECTX3), (4, VPI)] {
        let body = move |t: &mut Session<'_>| settings::description(t, card);
        suite
            .compare(format!("description/{name}"), same, body)
            .tier(Tier::OneIn(12));
    }
    // It gives the peer bad checksums, so it comes last.
    suite
        .add("tunnel/connectx5", connected(traffic::tunnel))
        .tier(Tier::OneIn(3));
    suite.sampled(12, 1)
}
