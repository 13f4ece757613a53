// SPDX-License-Identifier: GPL-2.0

//! What it costs to move data, and what the model itself costs.

use super::{Bench, FIRST};
use crate::check::find;
use crate::report::{Counts, Row};
use crate::suites::{fabric, tools::on_devices};
use anyhow::Result;
use std::time::{Duration, Instant};

const IPOIB_PAIR: &str = include_str!("../../../guest/ipoib-pair");

pub const TURNS: usize = 15;

impl Bench<'_, '_> {
    /// Has `measure` give a figure for side 0 and for side 1. They take turns to go first.
    pub fn alternate(
        &mut self,
        turns: usize,
        mut measure: impl FnMut(&mut Self, usize) -> Result<f64>,
    ) -> Result<(Vec<[f64; 2]>, [Counts; 2])> {
        self.counted(|bench| {
            let mut pairs = vec![[0.0; 2]; turns];
            for (turn, pair) in pairs.iter_mut().enumerate() {
                for side in [turn % 2, 1 - turn % 2] {
                    pair[side] = measure(bench, side)?;
                }
            }
            Ok(pairs)
        })
    }

    /// Runs the C driver's script, the Rust driver's, and the C driver's again as a control, in turns. Each
    /// run gives the number that it prints, and its driver's counts.
    pub fn controlled(
        &mut self,
        turns: usize,
        scripts: &[String; 2],
    ) -> Result<Vec<[(f64, Counts); 3]>> {
        self.in_turns(turns, |bench, side| {
            Ok(bench.t.sh(&scripts[side])?.trim().parse()?)
        })
    }

    /// The same where `measure` gives the number for a side.
    fn in_turns(
        &mut self,
        turns: usize,
        measure: impl Fn(&mut Self, usize) -> Result<f64>,
    ) -> Result<Vec<[(f64, Counts); 3]>> {
        let mut all = vec![<[(f64, Counts); 3]>::default(); turns];
        for (turn, runs) in all.iter_mut().enumerate() {
            for run in (turn..turn + 3).map(|nth| nth % 3) {
                let (figure, counts) = self.counted(|bench| measure(bench, run % 2))?;
                runs[run] = (figure, counts[run % 2].clone());
            }
        }
        Ok(all)
    }

    /// Reports what `figure` makes of each of the `turns` of [`Self::controlled`]. Gives both drivers' counts.
    pub fn report(
        &self,
        (work, unit): (&str, &'static str),
        turns: &[[(f64, Counts); 3]],
        figure: impl Fn(&(f64, Counts)) -> f64,
    ) -> [Counts; 2] {
        let figures = Vec::from_iter(turns.iter().map(|runs| runs.each_ref().map(&figure)));
        let mut counts = <[Counts; 2]>::default();
        for (sum, (_, run)) in turns.iter().flat_map(|runs| (0..2).zip(runs)) {
            run.iter()
                .for_each(|(name, count)| *counts[sum].entry(name).or_default() += count);
        }
        let row = Row::with_control(self.card, work, unit, &figures);
        row.with_counts(counts.clone()).record();
        counts
    }

    /// Reports the time of each driver's script, which prints it in seconds.
    fn transfer(&mut self, work: &str, scripts: [String; 2]) -> Result<()> {
        let turns = self.controlled(TURNS, &scripts)?;
        self.report((work, "ms"), &turns, |(seconds, _)| seconds * 1e3);
        Ok(())
    }

    pub fn devices(&mut self, side: usize) -> Result<[String; 2]> {
        Ok([self.t.device(FIRST[side])?, self.t.device(FIRST[side] + 1)?])
    }

    /// The microseconds of each of `count` writes of 64 KiB.
    fn write_time(&mut self, devices: &[String; 2], count: u32) -> Result<f64> {
        let text = on_devices(
            self.t,
            &format!("ib_write_bw -F -N -s 65536 -n {count}"),
            devices,
        )?;
        let mib: f64 = find(&text, r"^ 65536\s+\d+\s+\S+\s+(\S+)")?.parse()?;
        Ok(1e6 / 16.0 / mib)
    }

    /// Reports the time of `count` writes between each driver's `devices`.
    pub fn writes(&mut self, work: &str, devices: &[[String; 2]; 2], count: u32) -> Result<()> {
        let turns = self.in_turns(TURNS, |bench, side| bench.write_time(&devices[side], count))?;
        self.report((work, "us"), &turns, |(time, _)| *time);
        Ok(())
    }
}

pub fn perftest(bench: &mut Bench<'_, '_>) -> Result<()> {
    let devices = [bench.devices(0)?, bench.devices(1)?];
    bench.writes("transfer: ib_write_bw", &devices, 4000)
}

pub fn soft_roce(bench: &mut Bench<'_, '_>) -> Result<()> {
    bench.t.sh("modprobe -a dummy rdma_rxe; ip link add soft type dummy
        ip address add 10.9.0.1/24 dev soft; ip link set soft mtu 4200 up; rdma link add rxe0 type rxe netdev soft")?;
    let devices = [["rxe0"; 2].map(String::from), bench.devices(1)?];
    let (writes, _) = bench.alternate(5, |bench, side| {
        bench.write_time(&devices[side], [300, 4000][side])
    })?;
    let (sends, _) = bench.alternate(5, |bench, side| {
        let text = on_devices(bench.t, "ib_send_lat -F -s 2 -n 1000", &devices[side])?;
        Ok(find(&text, r"^ 2\s+1000\s+\S+\s+\S+\s+(\S+)")?.parse()?)
    })?;
    Row::new(
        bench.card,
        "model over Soft-RoCE: ib_write_bw",
        "us",
        &writes,
        0.05,
    )
    .record();
    Row::new(
        bench.card,
        "model over Soft-RoCE: ib_send_lat",
        "us",
        &sends,
        1.0,
    )
    .record();
    bench
        .t
        .sh("rdma link delete rxe0; ip link delete soft")
        .map(drop)
}

pub fn idle(bench: &mut Bench<'_, '_>) -> Result<()> {
    let model = &bench.t.guest.model;
    let (start, before) = (Instant::now(), model.processor_time()?);
    std::thread::sleep(Duration::from_secs(10));
    let pair =
        [start.elapsed(), model.processor_time()? - before].map(|time| time.as_secs_f64() * 1e3);
    Row::new(bench.card, "idle model over one core", "ms", &[pair], 0.01).record();
    Ok(())
}

/// The IPoIB address of a card's first port, in a network of 24 bits.
fn address(card: usize) -> String {
    format!("10.0.{}.{}", card / 2, card % 2 + 1)
}

/// Each driver's first card is both host and target.
pub fn nvme(bench: &mut Bench<'_, '_>) -> Result<()> {
    let mut scripts = [String::new(), String::new()];
    for (side, card) in FIRST.into_iter().enumerate() {
        let (pci, address, port) = (bench.t.pci(card), address(card), (side + 1).to_string());
        bench.t.sh(&format!(
            "modprobe ib_ipoib; link=$(ls {pci}/net | sort -V | head -n 1)
            ip address replace {address}/24 dev $link; ip link set $link up"
        ))?;
        bench.t.script(fabric::NVME_TARGET, &[&port, &address])?;
        bench.t.sh(&format!(
            "modprobe nvme_rdma
            nvme connect --transport rdma --traddr {address} --nqn disk{port} --keep-alive-tmo 600
            until [[ -e /dev/nvme{side}n1 ]]; do sleep 0.1; done"
        ))?;
        let dd = "dd bs=128K count=128 status=none";
        scripts[side] = format!(
            "TIMEFORMAT=%R; {{ time {{ {dd} if=/dev/zero of=/dev/nvme{side}n1 oflag=direct
            {dd} if=/dev/nvme{side}n1 of=/dev/null iflag=direct; }}; }} 2>&1"
        );
    }
    bench.transfer("transfer: NVMe over RDMA", scripts)?;
    bench.t.sh("nvme disconnect-all").map(drop)
}

/// Each driver's second card is in a network namespace of its own, so that packets cross the fabric.
pub fn ipoib(bench: &mut Bench<'_, '_>) -> Result<()> {
    const PINGS: u32 = 2000;
    for (side, card) in FIRST.into_iter().enumerate() {
        let [near, far] = [card, card + 1].map(|card| (bench.t.pci(card), address(card)));
        let namespace = format!("far{side}");
        bench
            .t
            .script(IPOIB_PAIR, &[&namespace, &near.0, &near.1, &far.0, &far.1])?;
        // Left to the kernel, one driver's two ends may share a processor and the other's not.
        for cpu in 0..2 {
            bench.t.sh(&format!(
                "cd {}/msi_irqs; for irq in *; do echo {cpu} >/proc/irq/$irq/smp_affinity_list; done",
                bench.t.pci(card + cpu)
            ))?;
        }
        bench.t.until(&format!("ping -c 1 -W 2 10.0.{side}.2"))?;
    }
    // A ping is a send and a receive on each card. One at a time, none share a doorbell.
    let (_, counts) = bench.alternate(1, |bench, side| {
        let ping = format!("ping -q -c {PINGS} -i 0.005 10.0.{side}.2");
        bench.t.sh(&ping).map(|_| 0.0)
    })?;
    let requests = f64::from(4 * PINGS);
    let mmio = bench.require("kernel request: MMIO", ("mmio", requests), &counts, 1.0);
    let interrupts = bench.require(
        "kernel request: interrupts",
        ("interrupts", requests),
        &counts,
        1.0,
    );
    // Given a size, iperf3 would end only at its next whole second.
    let iperf = |side| {
        format!("iperf3 --client 10.0.{side}.2 --time 1 --json | jq '.end.sum_received | .seconds * 16777216 / .bytes'")
    };
    bench
        .transfer("transfer: IPoIB", [0, 1].map(iperf))
        .and(mmio)
        .and(interrupts)
}
