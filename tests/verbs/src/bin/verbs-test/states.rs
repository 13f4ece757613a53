// SPDX-License-Identifier: GPL-2.0

//! The states of a queue pair.

use crate::rig::*;
use crate::{same, Options};
use anyhow::{ensure, Context, Result};
use verbs::{sys::*, Qp};

/// Every way forward, and from each state the ways to Error and to Reset.
pub fn transitions(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    for kind in [IBV_QPT_RC, IBV_QPT_UC] {
        let pair = (rig.a.qp(kind)?, rig.b.qp(kind)?);
        let (qp, attributes) = (&pair.0, Rig::towards(&rig.b, &pair.1));
        ensure!(
            qp.modify(IBV_QPS_RTS, &attributes, masks(kind)[2].1)
                .is_err(),
            "went from Reset to RTS"
        );
        let no_key = ibv_qp_attr {
            // A RoCE port shows one P_Key, but the drivers take any index of the card's table.
            pkey_index: match rig.a.is_roce() {
                true => u16::MAX,
                false => rig.a.port.pkey_tbl_len,
            },
            ..attributes
        };
        ensure!(
            qp.modify(IBV_QPS_INIT, &no_key, masks(kind)[0].1).is_err(),
            "a P_Key past the table was accepted"
        );

        if kind == IBV_QPT_RC {
            too_many_reads(&rig, qp, &attributes)?;
        }

        for steps in 1..=3 {
            for exit in [
                &[IBV_QPS_RESET][..],
                &[IBV_QPS_ERR, IBV_QPS_ERR, IBV_QPS_RESET],
            ] {
                let forward = masks(kind).into_iter().take(steps);
                for (state, mask) in forward.chain(exit.iter().map(|&state| (state, 0))) {
                    qp.modify(state, &attributes, mask)
                        .with_context(|| format!("type {kind} to state {state}"))?;
                    same!(qp.query()?.qp_state, state);
                    if state == IBV_QPS_INIT || state == IBV_QPS_RTS {
                        qp.modify(state, &attributes, IBV_QP_ACCESS_FLAGS)
                            .with_context(|| format!("staying in state {state}"))?;
                    }
                }
            }
        }
        let pair = rig.join(kind, pair, |_| {})?;
        rig.exchange(&pair, 1).context("after the resets")?;
    }
    query(&rig)
}

/// The core leaves this limit to the driver.
fn too_many_reads(rig: &Rig, qp: &verbs::Qp, attributes: &ibv_qp_attr) -> Result<()> {
    let [init, ready, _] = masks(IBV_QPT_RC);
    let most = rig.a.context.attributes()?.orig_attr.max_qp_rd_atom;
    let with = |reads: i32| -> Result<_> {
        let attributes = ibv_qp_attr {
            max_dest_rd_atomic: reads.try_into()?,
            ..*attributes
        };
        Ok(qp.modify(ready.0, &attributes, ready.1))
    };
    qp.modify(init.0, attributes, init.1)?;
    ensure!(
        with(most + 1)?.is_err(),
        "more than {most} reads at once were accepted"
    );
    with(most)?.context("as many reads as max_qp_rd_atom")?;
    Ok(qp.enter(IBV_QPS_RESET)?)
}

/// What was set comes back.
fn query(rig: &Rig) -> Result<()> {
    let psn = fastrand::u32(..1 << 24);
    let (a, b) = rig.connect_with(IBV_QPT_RC, |set| {
        (set.timeout, set.retry_cnt, set.rnr_retry, set.min_rnr_timer) = (19, 5, 6, 9);
        (set.max_rd_atomic, set.max_dest_rd_atomic, set.ah_attr.sl) = (2, 4, 3);
        (set.sq_psn, set.rq_psn, set.path_mtu) = (psn, psn ^ 0xfff, IBV_MTU_512);
    })?;
    let got = a.query()?;
    same!(
        (got.timeout, got.retry_cnt, got.rnr_retry, got.min_rnr_timer),
        (19, 5, 6, 9)
    );
    same!(
        (got.max_rd_atomic, got.max_dest_rd_atomic, got.ah_attr.sl),
        (2, 4, 3)
    );
    same!(
        (got.sq_psn, got.rq_psn, got.path_mtu),
        (psn, psn ^ 0xfff, IBV_MTU_512)
    );
    same!(
        (got.dest_qp_num, got.ah_attr.dlid, got.port_num),
        (b.number, rig.b.port.lid, PORT)
    );
    same!(got.qp_access_flags & REMOTE_ACCESS, REMOTE_ACCESS);
    Ok(())
}

pub fn drain(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let pair = rig.reliable()?;
    let (a, b) = &pair;
    rig.exchange(&pair, 1)?;

    let attributes = ibv_qp_attr {
        en_sqd_async_notify: 1,
        retry_cnt: 3,
        ..Default::default()
    };
    a.modify(IBV_QPS_SQD, &attributes, IBV_QP_EN_SQD_ASYNC_NOTIFY)
        .context("RTS to SQD")?;
    rig.a.context.expect_event(IBV_EVENT_SQ_DRAINED)?;
    a.modify(IBV_QPS_SQD, &attributes, IBV_QP_RETRY_CNT)
        .context("SQD to SQD")?;
    let drained = a.query()?;
    same!(
        (drained.qp_state, drained.sq_draining, drained.retry_cnt),
        (IBV_QPS_SQD, 0, 3)
    );

    b.receive(2, &rig.landing(2))?;
    a.send(rig.message(2))?;
    rig.b
        .cq
        .expect_none()
        .context("a drained queue must not send")?;
    a.enter(IBV_QPS_RTS).context("SQD to RTS")?;
    rig.a.cq.success(2)?;
    rig.b.cq.success(2)?;
    rig.verify()
}

pub fn migration(options: &Options) -> Result<()> {
    migrated_pair(&Rig::open(options)?).map(drop)
}

fn last_port(end: &End) -> Result<u8> {
    Ok(end.context.attributes()?.orig_attr.phys_port_cnt)
}

/// A connection that has moved to the last ports, and to another service level.
fn migrated_pair(rig: &Rig) -> Result<(Qp, Qp)> {
    let pair = rig.reliable()?;
    for (qp, here, there) in [(&pair.0, &rig.a, &rig.b), (&pair.1, &rig.b, &rig.a)] {
        let (port_num, dlid) = (last_port(here)?, there.context.port(last_port(there)?)?.lid);
        let attributes = ibv_qp_attr {
            alt_ah_attr: ibv_ah_attr {
                dlid,
                port_num,
                sl: 1,
                ..Default::default()
            },
            alt_port_num: port_num,
            alt_timeout: 18,
            path_mig_state: IBV_MIG_REARM,
            ..Default::default()
        };
        qp.modify(
            IBV_QPS_RTS,
            &attributes,
            IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE,
        )
        .context("loading the alternate path")?;
        // A transition that does not name the path must leave it loaded.
        qp.enter(IBV_QPS_RTS)?;
    }
    // Each end arms when it hears that the other has asked to.
    rig.exchange(&pair, 1)?;
    rig.exchange(&pair, 2)?;
    same!(
        [
            pair.0.query()?.path_mig_state,
            pair.1.query()?.path_mig_state
        ],
        [IBV_MIG_ARMED; 2]
    );

    let migrate = ibv_qp_attr {
        path_mig_state: IBV_MIG_MIGRATED,
        ..Default::default()
    };
    pair.0
        .modify(IBV_QPS_RTS, &migrate, IBV_QP_PATH_MIG_STATE)
        .context("migrating")?;
    rig.exchange(&pair, 3).context("on the alternate path")?;
    rig.b.context.expect_event(IBV_EVENT_PATH_MIG)?;
    for (qp, end) in [(&pair.0, &rig.a), (&pair.1, &rig.b)] {
        let got = qp.query()?;
        same!(
            (got.path_mig_state, got.ah_attr.sl, got.ah_attr.port_num),
            (IBV_MIG_MIGRATED, 1, last_port(end)?)
        );
    }
    Ok(pair)
}

/// A P_Key index is checked against the port to which a QP has migrated. The peer's last port must
/// have a shorter table than its first.
pub fn pkey_after_migration(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let pair = migrated_pair(&rig)?;
    let (qp, pkeys) = (
        &pair.1,
        rig.b.context.port(last_port(&rig.b)?)?.pkey_tbl_len,
    );
    ensure!(pkeys < rig.b.port.pkey_tbl_len, "the tables are alike");
    let with = |pkey_index| ibv_qp_attr {
        en_sqd_async_notify: 1,
        pkey_index,
        ..Default::default()
    };
    qp.modify(IBV_QPS_SQD, &with(0), IBV_QP_EN_SQD_ASYNC_NOTIFY)?;
    rig.b.context.expect_event(IBV_EVENT_SQ_DRAINED)?;
    let result = qp.modify(IBV_QPS_SQD, &with(pkeys), IBV_QP_PKEY_INDEX);
    ensure!(
        result.is_err(),
        "a P_Key past the new port's table was accepted"
    );
    qp.modify(IBV_QPS_SQD, &with(0), IBV_QP_PKEY_INDEX)?;
    qp.enter(IBV_QPS_RTS)?;
    rig.exchange(&pair, 4)
}

/// A path from the last port has the GID index that it was given.
pub fn gid_index(options: &Options) -> Result<()> {
    let rig = Rig::open(options)?;
    let (qp, port_num) = (rig.a.qp(IBV_QPT_RC)?, last_port(&rig.a)?);
    let path = ibv_ah_attr {
        port_num,
        ..rig.b.path()
    };
    let attributes = ibv_qp_attr {
        port_num,
        ah_attr: global(path, rig.b.context.gid(PORT, 0)?),
        ..Rig::towards(&rig.b, &qp)
    };
    for (state, mask) in masks(IBV_QPT_RC) {
        qp.modify(state, &attributes, mask)?;
    }
    let got = qp.query()?.ah_attr;
    same!(
        (got.port_num, got.is_global, got.grh.sgid_index),
        (port_num, 1, 0)
    );
    Ok(())
}
