// SPDX-License-Identifier: GPL-2.0

//! The advertised numbers of objects can be reached, and not passed.

use crate::Options;
use anyhow::{ensure, Context as _, Result};
use std::io;
use verbs::sys::*;
use verbs::{page_size, Buffer, Context, Cq, Mr, Pd, Qp, Srq};

/// The most objects of one kind that the kernel and this test's own set-up may hold.
const HELD_ELSEWHERE: usize = 64;
/// `mlx4_core` leaves its queue pairs for Fibre Channel out of the limit, and hands them out anyway.
const UNADVERTISED: usize = 1 << 17;
/// An InfiniHost context has doorbell records for not many more.
const PER_CONTEXT: usize = 8192;

/// Makes objects until that fails. `prepare` gives the way to make them in one context.
fn exhaust<T, F: Fn() -> io::Result<T>>(
    options: &Options,
    limit: fn(&ibv_device_attr) -> i32,
    prepare: impl Fn(Context, Pd) -> io::Result<F>,
) -> Result<()> {
    std::fs::write("/proc/sys/vm/max_map_count", "4000000")?;
    let limit = limit(
        &Context::open(Some(&options.device))?
            .attributes()?
            .orig_attr,
    ) as usize;
    let mut makers = Vec::new();
    for _ in 0..=(limit + UNADVERTISED) / PER_CONTEXT {
        let context = Context::open(Some(&options.device))?;
        makers.push(prepare(context.clone(), Pd::new(&context)?)?);
    }
    let mut objects = Vec::new();
    let error = loop {
        ensure!(
            objects.len() <= limit + UNADVERTISED,
            "made far more than the limit of {limit}"
        );
        match makers[objects.len() / PER_CONTEXT]() {
            Ok(object) => objects.push(object),
            Err(error) => break error,
        }
    };
    let made = objects.len();
    println!("made {made} of {limit}; one more: {error}");
    ensure!(
        made + HELD_ELSEWHERE >= limit,
        "only {made} of {limit} could be made: {error}"
    );
    ensure!(
        error.kind() == io::ErrorKind::OutOfMemory,
        "one more gave {error}, not ENOMEM"
    );
    if objects.is_empty() {
        return Ok(());
    }
    objects.swap_remove(0);
    makers[0]().map(drop).context("after one was destroyed")
}

pub const SMALLEST: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: 1,
    max_recv_wr: 1,
    max_send_sge: 1,
    max_recv_sge: 1,
    max_inline_data: 0,
};

pub fn queue_pairs(options: &Options) -> Result<()> {
    exhaust(
        options,
        |device| device.max_qp,
        |context, pd| {
            let cq = Cq::new(&context, 1)?;
            Ok(move || Qp::new(&pd, IBV_QPT_RC, &cq, None, SMALLEST))
        },
    )
}

pub fn completion_queues(options: &Options) -> Result<()> {
    exhaust(
        options,
        |device| device.max_cq,
        |context, _| Ok(move || Cq::new(&context, 1)),
    )
}

pub fn regions(options: &Options) -> Result<()> {
    let buffer = &Buffer::new(page_size())?;
    exhaust(
        options,
        |device| device.max_mr,
        |_, pd| Ok(move || Mr::new(&pd, buffer, 0)),
    )
}

pub fn shared_queues(options: &Options) -> Result<()> {
    exhaust(
        options,
        |device| device.max_srq,
        |_, pd| Ok(move || Srq::new(&pd, 1, 1)),
    )
}

/// Fills a small table of translations, which must serve again once a region has gone.
pub fn translations(options: &Options) -> Result<()> {
    let pd = Pd::new(&Context::open(Some(&options.device))?)?;
    let buffer = Buffer::new(2048 * page_size())?;
    // With this address the card cannot be given larger pages.
    let register = || {
        Mr::at(
            &pd,
            &buffer,
            0..buffer.size(),
            buffer.address() ^ page_size() as u64,
            0,
        )
    };
    let mut regions = Vec::from_iter((0..1000).map_while(|_| register().ok()));
    let error = register().err().context("the table is not small")?;
    ensure!(
        error.kind() == io::ErrorKind::OutOfMemory,
        "a full table gave {error}"
    );
    regions.pop().context("no region could be made")?;
    register().map(drop).context("after one was destroyed")
}
