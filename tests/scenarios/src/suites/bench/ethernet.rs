// SPDX-License-Identifier: GPL-2.0

//! What it costs to move data over Ethernet ports. Each driver's two cards have a network of their
//! own, and sockets are bound to their interfaces, so that packets cross the switch.

use super::{Bench, FIRST};
use crate::lan::{self, IPV4};
use crate::report::{Counts, Row};
use anyhow::Result;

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

    /// Reports the doorbells and the interrupts for each packet that a card sent.
    fn per_packet(&self, work: &str, counts: &[Counts; 2]) -> [bool; 2] {
        ["doorbells", "interrupts"].map(|name| {
            let each = |side: usize| {
                (100.0 * counts[side][name] / counts[side]["packets"]).round() / 100.0
            };
            let row = Row::new(
                self.card,
                format!("{work}: {name}"),
                name,
                &[[each(0), each(1)]],
                1.0,
            );
            row.with_counts(counts.clone()).record()
        })
    }
}

/// ping's arguments for the way from a driver's first card to its second.
fn far(side: usize) -> String {
    format!("-I lan{} 10.0.{side}.2", FIRST[side])
}

/// One at a time, no packets share a doorbell, so these counts must keep their bounds.
pub fn pings(bench: &mut Bench<'_, '_>) -> Result<()> {
    bench.connect_ethernet()?;
    let (_, counts) = bench.alternate(1, |bench, side| {
        let ping = format!("ping -q -c 2000 -i 0.005 {}", far(side));
        bench.t.sh(&ping).map(|_| 0.0)
    })?;
    let holds = bench.per_packet("ping packet", &counts);
    anyhow::ensure!(holds == [true; 2], "a count misses its bound: {counts:?}");
    Ok(())
}

/// How many packets share a doorbell or an interrupt here depends on timing.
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
            jq '.end.sum_received | .seconds * 16777216 / .bytes'"
        )
    });
    for port in [5201, 5202] {
        bench.t.until(&lan::tcp_listener(port))?;
    }
    let ((), counts) = bench.counted(|bench| bench.transfer("transfer: iperf3", scripts))?;
    bench.per_packet("iperf3 packet", &counts);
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
