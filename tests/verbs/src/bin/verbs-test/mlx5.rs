// SPDX-License-Identifier: GPL-2.0

//! What only a card of the mlx5 generation has, or lacks.

use crate::queues::{deliver, receiving_on};
use crate::rig::{Rig, PORT};
use crate::{same, Options};
use anyhow::{ensure, Context as _, Result};
use rustix::io::Errno;
use std::time::{Duration, UNIX_EPOCH};
use verbs::sys::*;
use verbs::{page_size, Buffer, Context, Cq, Mr, Mw, Pd, Qp, Srq, StampedCq};

/// Prints what mlx5dv_query_device says of software parsing, when it is asked and when not.
pub fn software_parsing(options: &Options) -> Result<()> {
    let context = Context::open(Some(&options.device))?;
    for (label, mask) in [("asked", MLX5DV_CONTEXT_MASK_SWP), ("not asked", 0)] {
        let found = context.mlx5_attributes(mask.into())?;
        let caps = found.sw_parsing_caps;
        println!(
            "{label}: comp_mask {:#x}, sw_parsing_offloads {:#x}, supported_qpts {:#x}",
            found.comp_mask, caps.sw_parsing_offloads, caps.supported_qpts
        );
    }
    Ok(())
}

/// A completion's stamp lies between two readings of the card's clock, and gives the time of day.
pub fn wall_clock(options: &Options) -> Result<()> {
    /// The page was set from the system's clock, between two accesses to an emulated card.
    const OFFSET: Duration = Duration::from_millis(500);
    let rig = Rig::open(options)?;
    let cq = StampedCq::with_time_of_day(&rig.b.context, 32)?;
    let pair = receiving_on(&rig, cq.cq(), None)?;
    let now = || -> Result<_> { Ok((rig.b.context.clock()?, UNIX_EPOCH.elapsed()?)) };
    let kilohertz = u128::from(rig.b.context.attributes()?.hca_core_clock);
    let mut first = None;
    for id in 0..5 {
        let before = now()?;
        deliver(&rig, &pair, id..id + 1)?;
        let ((stamp, time), after) = (cq.next_time()?, now()?);
        ensure!(
            (before.0..=after.0).contains(&stamp)
                && (before.1 - OFFSET..after.1 + OFFSET).contains(&time),
            "{:?} is not between {before:?} and {after:?}",
            (stamp, time)
        );
        let (first_stamp, first_time) = *first.get_or_insert((stamp, time));
        let counted = u128::from(stamp - first_stamp) * 1_000_000 / kilohertz;
        let error = (time - first_time).as_nanos().abs_diff(counted);
        ensure!(
            error <= 10 + counted / 1_000_000,
            "the time is {error} ns off after {counted} ns"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// An Ethernet port has no RoCE and cannot receive. Nothing says that it can, and the verbs refuse.
pub fn not_advertised(options: &Options) -> Result<()> {
    let context = Context::open(Some(&options.device))?;
    let device = context.attributes()?.orig_attr;
    same!(
        (
            device.max_srq,
            device.max_mw,
            device.max_mcast_grp,
            device.max_ah,
            device.atomic_cap
        ),
        (0, 0, 0, 0, IBV_ATOMIC_NONE)
    );
    same!(context.port(PORT)?.gid_tbl_len, 0);

    let (pd, cq) = (Pd::new(&context)?, Cq::new(&context, 1)?);
    let qp = |kind| Qp::new(&pd, kind, &cq, None, crate::limits::SMALLEST).err();
    for (what, error) in [
        ("an RC QP", qp(IBV_QPT_RC)),
        ("a UD QP", qp(IBV_QPT_UD)),
        ("a raw packet QP that receives", qp(IBV_QPT_RAW_PACKET)),
        ("an SRQ", Srq::new(&pd, 1, 1).err()),
        ("a window", Mw::new(&pd, IBV_MW_TYPE_1).err()),
    ] {
        let error = error.with_context(|| format!("{what} was made"))?;
        same!(
            (what, Errno::from_io_error(&error)),
            (what, Some(Errno::OPNOTSUPP))
        );
    }
    Ok(())
}

/// A raw packet QP goes to each of its states, from each that leads there.
pub fn raw_states(options: &Options) -> Result<()> {
    let context = Context::open(Some(&options.device))?;
    let (pd, cq) = (Pd::new(&context)?, Cq::new(&context, 16)?);
    let _mr = Mr::new(&pd, &Buffer::new(page_size())?, 0)?;
    let cap = ibv_qp_cap {
        max_send_wr: 16,
        max_send_sge: 2,
        ..Default::default()
    };
    let qp = Qp::new(&pd, IBV_QPT_RAW_PACKET, &cq, None, cap)?;
    let on_port = ibv_qp_attr {
        port_num: PORT,
        ..Default::default()
    };
    for exit in [&[IBV_QPS_RESET][..], &[IBV_QPS_ERR, IBV_QPS_RESET], &[]] {
        qp.modify(IBV_QPS_INIT, &on_port, IBV_QP_PORT)?;
        for &state in [IBV_QPS_RTR, IBV_QPS_RTS].iter().chain(exit) {
            qp.enter(state)
                .with_context(|| format!("to state {state}"))?;
            same!(qp.query()?.qp_state, state);
        }
    }
    Ok(())
}

/// Makes enough CQs for firmware to need more pages, and keeps them until it is killed.
pub fn hold_queues(options: &Options) -> Result<()> {
    let context = Context::open(Some(&options.device))?;
    let _held = Result::<Vec<_>, _>::from_iter((0..300).map(|_| Cq::new(&context, 1)))?;
    println!("holding");
    loop {
        std::thread::park();
    }
}
