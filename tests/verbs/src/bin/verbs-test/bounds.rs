// SPDX-License-Identifier: GPL-2.0

//! Each bound that the core leaves to the driver: the last value is taken, and the next refused.

use crate::rig::*;
use crate::Options;
use anyhow::{ensure, Context, Result};
use std::io;
use verbs::sys::*;
use verbs::Srq;

/// Tavor, and Arbel in its compatible mode.
const TAVOR_FORMAT: [u32; 2] = [23108, 25208];

/// `attempt` must take `last`, and give EINVAL for what is `gap` above that.
fn bound(what: &str, last: u32, gap: u32, attempt: impl Fn(u32) -> io::Result<()>) -> Result<()> {
    let (past, result) = (last + gap, attempt(last + gap));
    ensure!(
        matches!(&result, Err(error) if error.kind() == io::ErrorKind::InvalidInput),
        "{what} {past} gave {result:?}, not EINVAL"
    );
    attempt(last).with_context(|| format!("{what} {last}"))
}

type Setter = fn(&mut ibv_qp_attr, u32);

/// The attributes of a QP on port `here`, whose alternate path is on port `there`.
fn queue_pair(end: &End, here: u8, there: u8) -> Result<()> {
    let (device, qp) = (end.context.attributes()?.orig_attr, end.qp(IBV_QPT_RC)?);
    let last_pkey = |port| Ok::<_, io::Error>(u32::from(end.context.port(port)?.pkey_tbl_len) - 1);
    let path = |port_num| ibv_ah_attr {
        port_num,
        ..end.path()
    };
    let valid = ibv_qp_attr {
        port_num: here,
        ah_attr: path(here),
        alt_port_num: there,
        alt_ah_attr: path(there),
        ..Rig::towards(end, &qp)
    };
    let bounds: [(&str, u32, Setter); 4] = [
        ("pkey_index", last_pkey(here)?, |attr, value| {
            attr.pkey_index = value as u16
        }),
        ("alt_pkey_index", last_pkey(there)?, |attr, value| {
            attr.alt_pkey_index = value as u16
        }),
        (
            "max_rd_atomic",
            device.max_qp_init_rd_atom as u32,
            |attr, value| attr.max_rd_atomic = value as u8,
        ),
        (
            "max_dest_rd_atomic",
            device.max_qp_rd_atom as u32,
            |attr, value| attr.max_dest_rd_atomic = value as u8,
        ),
    ];
    for (name, last, set) in bounds {
        bound(name, last, 1, |value| {
            let mut attributes = valid;
            set(&mut attributes, value);
            qp.enter(IBV_QPS_RESET)?;
            masks(IBV_QPT_RC).into_iter().try_for_each(|(state, mask)| {
                let alternate = if state == IBV_QPS_RTR {
                    IBV_QP_ALT_PATH
                } else {
                    0
                };
                qp.modify(state, &attributes, mask | alternate)
            })
        })?;
    }
    Ok(())
}

fn shared_queue(end: &End) -> Result<()> {
    let device = end.context.attributes()?.orig_attr;
    // `ib_mthca` lets a Tavor's limit count the WQE that always stays free.
    let gap = 1 + u32::from(TAVOR_FORMAT.contains(&device.vendor_part_id));
    for size in [1, 15, 100] {
        let srq = Srq::new(&end.pd, size, 1)?;
        bound("srq_limit", srq.query()?.max_wr, gap, |limit| {
            srq.arm(limit)
        })?;
    }
    Ok(())
}

pub fn attributes(options: &Options) -> Result<()> {
    let end = End::open(options)?;
    let last = end.context.attributes()?.orig_attr.phys_port_cnt;
    for (here, there) in [(PORT, last), (last, PORT)] {
        queue_pair(&end, here, there).with_context(|| format!("ports {here} and {there}"))?;
    }
    shared_queue(&end)
}
