// SPDX-License-Identifier: GPL-2.0

//! Contexts, queries and mappings. These need no subnet.

use crate::rig::PORT;
use crate::{same, Options};
use anyhow::{ensure, Context as _, Result};
use rustix::mm::{MprotectFlags, ProtFlags};
use std::os::unix::fs::FileExt;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use verbs::uverbs::{device_node, Dialect, Uverbs};
use verbs::{Context, Pd};

/// 32 threads query at once. Each asks about its own port, so that a reply that reaches the wrong
/// thread shows wherever the ports differ.
pub fn port_threads(options: &Options) -> Result<()> {
    const THREADS: usize = 32;
    let describe = |context: &Context, port| {
        context
            .port(port)
            .map(|attributes| format!("{attributes:?}"))
    };
    let context = Context::open(Some(&options.device))?;
    let ports = 1..=context.attributes()?.orig_attr.phys_port_cnt;
    let expected = ports
        .map(|port| Ok((port, describe(&context, port)?)))
        .collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(THREADS);
    let worker = |(port, expected): &(u8, String)| -> Result<()> {
        let context = Context::open(Some(&options.device));
        start.wait();
        let context = context?;
        for _ in 0..20 {
            same!(describe(&context, *port)?, *expected);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = expected
            .iter()
            .cycle()
            .take(THREADS)
            .map(|port| scope.spawn(|| worker(port)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("no worker panics"))
    })
}

/// 200 threads read a port's state from sysfs, as any user may. Prints how long the reads took.
pub fn state_readers(options: &Options) -> Result<()> {
    const THREADS: usize = 200;
    let path = format!(
        "/sys/class/infiniband/{}/ports/{PORT}/state",
        options.device
    );
    let start = Barrier::new(THREADS);
    let reader = || -> Result<Vec<Duration>> {
        let file = std::fs::File::open(&path);
        start.wait();
        let (file, began, mut waits) = (file?, Instant::now(), Vec::new());
        while waits.is_empty() || began.elapsed().as_secs() < options.seconds {
            let asked = Instant::now();
            file.read_at(&mut [0; 64], 0).context("a read failed")?;
            waits.push(asked.elapsed());
        }
        Ok(waits)
    };
    let waits = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(reader)));
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.expect("no reader panics"))
            .collect::<Result<Vec<_>>>()
    })?
    .concat();
    println!(
        "{} reads, mean {} ms, worst {} ms",
        waits.len(),
        waits.iter().sum::<Duration>().as_millis() / waits.len() as u128,
        waits.iter().max().context("nobody read")?.as_millis()
    );
    Ok(())
}

pub fn contexts(options: &Options) -> Result<()> {
    let mut domains = Vec::new();
    for _ in 0..16 {
        let context = Context::open(Some(&options.device))?;
        for _ in 0..4 {
            domains.push(Pd::new(&context).context("ibv_alloc_pd")?);
        }
    }
    fastrand::shuffle(&mut domains);
    drop(domains);

    let context = Context::open(Some(&options.device))?;
    let ports = context.attributes()?.orig_attr.phys_port_cnt;
    ensure!(
        context.port(0).is_err() && context.port(ports + 1).is_err(),
        "a port that is not there answered"
    );
    ensure!(
        context.gid(PORT, 0)?[8..] != [0; 8],
        "the first GID has no GUID"
    );
    Ok(())
}

/// Prints which pages of the device can be mapped, and how.
pub fn mappings(options: &Options) -> Result<()> {
    const CLOCK_PAGE: u64 = 3;
    let node = device_node(&options.device)?;
    // A driver may let a context map a page only once.
    let try_map = |page, pages, rights, then| {
        Uverbs::open(&node).map(|device| device.try_map(page, pages, rights, then).is_ok())
    };
    let (read, write) = (ProtFlags::READ, ProtFlags::WRITE);
    ensure!(try_map(0, 1, write, None)?, "cannot map the doorbell page");
    println!("doorbells: true");
    ensure!(
        !try_map(0, 2, write, None)?,
        "mapped the doorbell page and its neighbour"
    );
    if Uverbs::open(&node)?.dialect == Dialect::Mlx4 {
        println!("BlueFlame: {}", try_map(1, 1, write, None)?);
        println!("clock: {}", try_map(CLOCK_PAGE, 1, read, None)?);
        for (what, page, pages, rights, then) in [
            ("the clock writable", CLOCK_PAGE, 1, read | write, None),
            (
                "the clock executable",
                CLOCK_PAGE,
                1,
                read | ProtFlags::EXEC,
                None,
            ),
            (
                "the clock, and made it writable",
                CLOCK_PAGE,
                1,
                read,
                Some(MprotectFlags::WRITE),
            ),
            ("the clock and its neighbour", CLOCK_PAGE, 2, read, None),
            ("page 2", 2, 1, read, None),
            ("a far page", 1 << 40, 1, read, None),
        ] {
            ensure!(!try_map(page, pages, rights, then)?, "mapped {what}");
        }
    }
    Ok(())
}
