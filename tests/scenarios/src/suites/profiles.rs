// SPDX-License-Identifier: GPL-2.0

//! Profiles with the values of real cards that no card of the other suites has.

use super::verbs::verbs_test;
use crate::check::has;
use crate::differences::same;
use crate::session::Session;
use crate::suite::{Machine, Stage, Suite};
use anyhow::{ensure, Result};
use std::time::Duration;

const CARDS: [&str; 5] = [
    "tests/scenarios/profiles/clear-int-bar2.toml",
    "tests/scenarios/profiles/no-inta.toml",
    "tests/scenarios/profiles/port-counters.toml",
    "tests/scenarios/profiles/system-eqs.toml",
    "connectx3-pro",
];
const CLEAR_INT_BAR2: usize = 0;
/// For each card: its name, its device id, and the files in its first port's `hw_counters`.
const EXPECTED: [(&str, u16, usize); 5] = [
    ("clear-int-bar2", 26438, 0),
    ("no-inta", 23108, 0),
    ("port-counters", 4099, 24),
    ("system-eqs", 4099, 24),
    ("connectx3-pro", 4103, 24),
];

/// The card is what its profile says, and carries traffic with completion events.
fn works(t: &mut Session<'_>, card: usize) -> Result<String> {
    let (_, id, counters) = EXPECTED[card];
    verbs_test(t, "cq-notify", card, card)?;
    let device = t.device(card)?;
    let text = t.sh(&format!(
        "ibv_devinfo -v -d {device} | grep -v _lid:; shopt -s nullglob
        files=(/sys/class/infiniband/{device}/ports/1/hw_counters/*); echo counters ${{#files[@]}}"
    ))?;
    let (id, counters) = (
        format!(r"vendor_part_id:\s+{id}$"),
        format!("^counters {counters}$"),
    );
    has(&text, &[&id, &counters, "PORT_ACTIVE"])?;
    Ok(text)
}

/// A line that the driver cannot lower interrupts the guest without end.
fn quiet_on_intx(t: &mut Session<'_>) -> Result<()> {
    let card = CLEAR_INT_BAR2;
    let modules = Vec::from_iter(t.modules(t.driver, card).iter().rev().copied());
    t.sh(&format!(
        "kill $(</run/opensm.pid); while [[ -e /proc/$(</run/opensm.pid) ]]; do sleep 0.1; done
        rmmod {}",
        modules.join(" ")
    ))?;
    let before = t.stats(card)?.interrupts_by_kind["intx"];
    t.with_card(card, "msi_x=0", |t| {
        let count = format!(
            "awk -v irq=$(<{}/irq): '$1 == irq {{ print $2 + $3 }}' /proc/interrupts",
            t.pci(card)
        );
        let counts = |t: &mut Session<'_>| -> Result<(u64, u64)> {
            let raised = t.stats(card)?.interrupts_by_kind["intx"];
            Ok((t.sh(&count)?.trim().parse()?, raised))
        };
        let (taken, raised) = counts(t)?;
        ensure!(raised > before && taken > 0, "the card did not use INTx");
        std::thread::sleep(Duration::from_secs(1));
        let after = counts(t)?;
        let (taken, raised) = (after.0 - taken, after.1 - raised);
        // The end of the probe may still send commands, one of them between the two readings.
        ensure!(
            taken <= 10 * (raised + 1),
            "an idle guest took {taken} interrupts for {raised} events"
        );
        Ok(())
    })
}

pub fn suite() -> Suite {
    let mut suite = Suite::in_guest("profiles", Machine::new(&CARDS, Stage::Subnet));
    for (card, (name, ..)) in EXPECTED.into_iter().enumerate() {
        suite.compare(format!("works/{name}"), same, move |t| works(t, card));
    }
    // This takes the cards away, so it comes last.
    suite.add("quiet-on-intx", quiet_on_intx);
    suite.sampled(4, 4)
}
