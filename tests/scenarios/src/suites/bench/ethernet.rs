// SPDX-License-Identifier: GPL-2.0

//! What it costs to move data over Ethernet ports. Each driver's two cards have a network of their
//! own, and sockets are bound to their interfaces, so that packets cross the switch.

use super::{transfers::TURNS, Bench, FIRST};
use crate::lan::{self, IPV4};
use crate::report::Counts;
use anyhow::{ensure, Result};

impl Bench<'_, '_> {
    fn connect_ethernet(&mut self) -> Result<()> {
        for card in 0..4 {
            let (side, end) = (card / 2, card % 2);
            let address = format!("10.0.{side}.{}/24", end + 1);
            lan::up(self.t, (card, 1), &format!("lan{card}"), &[&address])?;
            // Left to the kernel, one driver's two ends may share a processor and the other's not.
            self.t.sh(&format!(
                "cd {}/msi_irqs; for irq in *; do echo {end} >/proc/irq/$irq/smp_affinity_list; done",
                self.t.pci(card)
            ))?;
        }
        (0..2).try_for_each(|side| lan::ping(self.t, &far(side), 56))
    }

    /// Reports the doorbells and the interrupts for each packet that a card sent, and gives the drivers'
    /// counts. How many packets share one depends on timing.
    fn per_packet(&self, work: &str, turns: &[[(f64, Counts); 3]]) -> [Counts; 2] {
        let [_, counts] = ["doorbells", "interrupts"].map(|name| {
            let work = format!("{work} packet: {name}");
            self.report((&work, "each"), turns, |(_, counts)| {
                counts[name] / counts["packets"]
            })
        });
        counts
    }
}

/// ping's arguments for the way from a driver's first card to its second.
fn far(side: usize) -> String {
    format!("-I lan{} 10.0.{side}.2", FIRST[side])
}

/// Few of these packets share anything, so each costs nearly a whole number of doorbells and of
/// interrupts. Ours must be no higher a number. The interrupts of commands are left out of that.
pub fn pings(bench: &mut Bench<'_, '_>) -> Result<()> {
    bench.connect_ethernet()?;
    let scripts = [0, 1].map(|side| format!("ping -q -c 200 -i 0.005 {} >&2; echo 0", far(side)));
    let turns = bench.controlled(9, &scripts)?;
    let counts = bench.per_packet("ping", &turns);
    let [c, rust] = counts.map(|counts| {
        [
            counts["doorbells"],
            counts["interrupts"] - counts["commands"],
        ]
        .map(|count| (count / counts["packets"]).round())
    });
    ensure!(
        rust[0] <= c[0] && rust[1] <= c[1],
        "a packet costs {rust:?} doorbells and interrupts, and on the C driver {c:?}"
    );
    Ok(())
}

pub fn iperf(bench: &mut Bench<'_, '_>) -> Result<()> {
    bench.connect_ethernet()?;
    let scripts = [0, 1].map(|side| {
        let (near, port) = (FIRST[side], 5201 + side);
        bench.t.spawn(&format!(
            "exec iperf3 --server --port {port} --bind-dev lan{} >/dev/null",
            near + 1
        ));
        format!(
            "iperf3 --client 10.0.{side}.2 --port {port} --bind-dev lan{near} --time 1 --json |
            jq '.end.sum_received | .seconds * 1000 * 16777216 / .bytes'"
        )
    });
    for port in [5201, 5202] {
        bench.t.until(&lan::tcp_listener(port))?;
    }
    // How many packets share an interrupt varies widely from one second to the next.
    let turns = bench.controlled(3 * TURNS, &scripts)?;
    bench.per_packet("iperf3", &turns);
    bench.report(("transfer: iperf3", "ms"), &turns, |(time, _)| *time);
    Ok(())
}

pub fn roce(bench: &mut Bench<'_, '_>) -> Result<()> {
    bench.connect_ethernet()?;
    let mut devices = [bench.devices(0)?, bench.devices(1)?];
    for (card, device) in devices.as_flattened_mut().iter_mut().enumerate() {
        let index = lan::gid_index(bench.t, &bench.t.pci(card), 2, IPV4)?;
        *device += &format!(" -x {index}");
    }
    bench.writes("transfer: ib_write_bw over RoCE v2", &devices, 1000)
}
