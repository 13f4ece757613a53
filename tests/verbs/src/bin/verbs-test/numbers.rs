// SPDX-License-Identifier: GPL-2.0

//! The numbers and keys that objects get as they come and go.

use crate::rig::*;
use crate::Options;
use anyhow::{ensure, Context, Result};
use std::collections::HashSet;
use verbs::sys::*;
use verbs::{Mr, Srq};

/// A late packet must not find a new QP under its old number. Its events must find it, whatever
/// the number has above its index. Prints the numbers whose events came.
pub fn fresh_qpns(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (mut seen, cap) = (
        HashSet::new(),
        ibv_qp_cap {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        },
    );
    for _ in 0..10 {
        let qps = (0..100).map(|_| verbs::Qp::new(&rig.a.pd, IBV_QPT_RC, &rig.a.cq, None, cap));
        for qp in qps.collect::<Result<Vec<_>, _>>()? {
            ensure!(
                seen.insert(qp.number),
                "QPN {:#x} came again after {} QPs",
                qp.number,
                seen.len()
            );
        }
        let pair = rig.reliable()?;
        rig.exchange(&pair, 1)?;
        let (qp, number) = (&pair.0, pair.0.number);
        let notify = ibv_qp_attr {
            en_sqd_async_notify: 1,
            ..Default::default()
        };
        qp.modify(IBV_QPS_SQD, &notify, IBV_QP_EN_SQD_ASYNC_NOTIFY)?;
        let event = rig.a.context.expect_event(IBV_EVENT_SQ_DRAINED);
        event.with_context(|| format!("QPN {number:#x}"))?;
        println!("{number:#08x}");
    }
    Ok(())
}

/// An SRQ can receive into any region, though one key ends its scatter lists. Prints the keys.
pub fn srq_keys(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let srq = Srq::new(&rig.b.pd, 16, 2)?;
    let qps = (
        rig.a.qp(IBV_QPT_RC)?,
        rig.b.qp_on(IBV_QPT_RC, &rig.b.cq, Some(&srq))?,
    );
    let (a, _b) = rig.join(IBV_QPT_RC, qps, |_| {})?;
    for id in 0..300 {
        let region = Mr::new(&rig.b.pd, &rig.b.arena.buffer, FULL_ACCESS)?;
        let entry = region.sge(Rig::slot(id));
        println!("{:#010x}", entry.lkey);
        srq.receive(id, &[entry])?;
        a.send(rig.message(id))?;
        let received = rig.b.cq.success(id).and_then(|_| rig.a.cq.success(id));
        received.with_context(|| format!("key {:#x}", entry.lkey))?;
    }
    rig.verify()
}
