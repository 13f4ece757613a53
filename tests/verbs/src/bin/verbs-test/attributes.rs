// SPDX-License-Identifier: GPL-2.0

//! Work that sets every attribute of every object, so that two drivers' commands can be compared.

use crate::rig::*;
use crate::{same, Options};
use anyhow::{Context, Result};
use verbs::sys::*;
use verbs::{Ah, Cq, Mr, Qp, Srq, Work, Xrcd};

const SIZES: ibv_qp_cap = ibv_qp_cap {
    max_send_wr: 16,
    max_recv_wr: 32,
    max_send_sge: 2,
    max_recv_sge: 3,
    max_inline_data: 0,
};
const SENDS_ONLY: ibv_qp_cap = ibv_qp_cap {
    max_recv_wr: 0,
    max_recv_sge: 0,
    ..SIZES
};
/// ConnectX-4 and -5, which have no way to SQD.
const MLX5: std::ops::RangeInclusive<u32> = 4115..=4121;
/// No port has this LID.
const NOWHERE: u16 = 0x1234;

/// A state to enter, with the attributes that this requires and those that it allows.
struct Move(ibv_qp_state, u32, u32);

/// A way through every state that software can ask for, by the specification's table.
fn moves(kind: ibv_qp_type) -> [Move; 8] {
    let when = |kinds: &[ibv_qp_type], mask| if kinds.contains(&kind) { mask } else { 0 };
    let datagram = |mask| when(&[IBV_QPT_UD], mask);
    let connected = |mask| mask & !datagram(mask);
    let reliable = |mask| connected(mask) & !when(&[IBV_QPT_UC], mask);
    let requester = |mask| when(&[IBV_QPT_RC, IBV_QPT_XRC_SEND], mask);
    let responder = |mask| when(&[IBV_QPT_RC, IBV_QPT_XRC_RECV], mask);

    let rights = datagram(IBV_QP_QKEY) | connected(IBV_QP_ACCESS_FLAGS);
    let init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights;
    let receive = connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
        | responder(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    let retries = reliable(IBV_QP_TIMEOUT)
        | requester(IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    let live = rights
        | connected(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
        | responder(IBV_QP_MIN_RNR_TIMER);
    let drained = live
        | retries
        | IBV_QP_PKEY_INDEX
        // The core adds the port to a new path, and only a reliable QP may change that.
        | reliable(IBV_QP_AV | IBV_QP_PORT)
        | responder(IBV_QP_MAX_DEST_RD_ATOMIC);
    [
        Move(IBV_QPS_INIT, init, 0),
        Move(IBV_QPS_INIT, 0, init),
        Move(
            IBV_QPS_RTR,
            receive,
            rights | IBV_QP_PKEY_INDEX | connected(IBV_QP_ALT_PATH),
        ),
        Move(IBV_QPS_RTS, IBV_QP_SQ_PSN | retries, live),
        Move(IBV_QPS_RTS, 0, live),
        Move(IBV_QPS_SQD, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY),
        Move(IBV_QPS_SQD, 0, drained),
        Move(IBV_QPS_RTS, 0, live),
    ]
}

/// On RoCE, the destination is the port's own address with bit 7 flipped. Unless that is link-local,
/// the kernel must know its MAC address.
fn random_path(end: &End, port_num: u8) -> ibv_ah_attr {
    let mut path = ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid {
                raw: fastrand::u128(..).to_be_bytes(),
            },
            flow_label: fastrand::u32(..1 << 20),
            sgid_index: 0,
            hop_limit: fastrand::u8(..),
            traffic_class: fastrand::u8(..),
        },
        dlid: fastrand::u16(0x100..0xc000),
        sl: fastrand::u8(..16),
        src_path_bits: fastrand::u8(..128),
        // No rate has the code 1.
        static_rate: match fastrand::u8(1..=IBV_RATE_120_GBPS as u8) {
            1 => IBV_RATE_MAX as u8,
            rate => rate,
        },
        is_global: fastrand::bool().into(),
        port_num,
    };
    if end.is_roce() {
        path.grh.dgid.raw = (u128::from_be_bytes(end.gid) ^ 0x80).to_be_bytes();
        (path.grh.sgid_index, path.is_global) = (end.gid_index, 1);
        // It becomes a priority, of which Ethernet has eight.
        path.sl %= 8;
    }
    path
}

/// A valid value for each attribute of a QP on `port_num`, of a card with `ports`.
fn random_attributes(end: &End, port_num: u8, ports: u8) -> ibv_qp_attr {
    let alt_port_num = fastrand::u8(1..=ports);
    ibv_qp_attr {
        path_mtu: fastrand::u32(IBV_MTU_256..=end.port.max_mtu),
        path_mig_state: [IBV_MIG_MIGRATED, IBV_MIG_REARM][fastrand::usize(..2)],
        qkey: fastrand::u32(..1 << 31),
        rq_psn: fastrand::u32(..1 << 24),
        sq_psn: fastrand::u32(..1 << 24),
        dest_qp_num: fastrand::u32(..1 << 24),
        qp_access_flags: fastrand::u32(..) & REMOTE_ACCESS,
        ah_attr: random_path(end, port_num),
        alt_ah_attr: random_path(end, alt_port_num),
        pkey_index: fastrand::u16(..end.port.pkey_tbl_len),
        alt_pkey_index: fastrand::u16(..end.port.pkey_tbl_len),
        en_sqd_async_notify: 1,
        max_rd_atomic: fastrand::u8(..=16),
        max_dest_rd_atomic: fastrand::u8(..=4),
        min_rnr_timer: fastrand::u8(..32),
        port_num,
        timeout: fastrand::u8(..32),
        retry_cnt: fastrand::u8(..8),
        rnr_retry: fastrand::u8(..8),
        alt_port_num,
        alt_timeout: fastrand::u8(..32),
        ..Default::default()
    }
}

/// Takes `qp` from Reset to RTS and back: with no optional attribute, with all, and with each alone.
fn tour(end: &End, kind: ibv_qp_type, qp: &Qp) -> Result<()> {
    let device = end.context.attributes()?.orig_attr;
    let drains = !MLX5.contains(&device.vendor_part_id);
    // The core allows RoCE no alternate path.
    let (ports, banned) = match end.is_roce() {
        true => (1, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE),
        false => (device.phys_port_cnt, 0),
    };
    for (round, port) in [1, ports, 1, ports].into_iter().enumerate() {
        let mut state = IBV_QPS_RESET;
        for Move(next, required, optional) in moves(kind) {
            if next == IBV_QPS_SQD && !drains {
                break;
            }
            let optional = optional & !banned;
            let each = (0..u32::BITS).map(|bit| optional & (1 << bit));
            let choices = match round {
                0 => vec![0],
                3 if next == state => each.filter(|&bit| bit != 0).collect(),
                _ => vec![optional],
            };
            for mask in choices.into_iter().map(|chosen| required | chosen) {
                qp.modify(next, &random_attributes(end, port, ports), mask)
                    .with_context(|| {
                        format!("type {kind}, state {state} to {next}, mask {mask:#x}")
                    })?;
            }
            state = next;
        }
        same!(qp.query()?.qp_state, IBV_QPS_RTS);
        if round % 2 == 0 {
            qp.enter(IBV_QPS_ERR)?;
        }
        qp.enter(IBV_QPS_RESET)?;
    }
    Ok(())
}

/// Fails a send of an unreliable QP, and takes that from the Send Queue Error state back to RTS.
fn recover(end: &End, kind: ibv_qp_type) -> Result<()> {
    let (qp, attributes) = (end.qp(kind)?, random_attributes(end, PORT, 1));
    let path = ibv_ah_attr {
        dlid: NOWHERE,
        ..end.path()
    };
    let [init, _, receive, send, ..] = moves(kind);
    let rights = init.1 & (IBV_QP_QKEY | IBV_QP_ACCESS_FLAGS);
    for Move(state, mask, _) in [init, receive, send] {
        let attributes = ibv_qp_attr {
            ah_attr: path,
            pkey_index: 0,
            ..attributes
        };
        qp.modify(state, &attributes, mask)?;
    }
    let (ah, outside) = (Ah::new(&end.pd, path)?, end.mr.sge(ARENA..ARENA + 8));
    for mask in [0, rights] {
        qp.send(Work::new(0, IBV_WR_SEND, &[outside]).to(&ah, 1, QKEY))?;
        end.cq.expect(0, IBV_WC_LOC_PROT_ERR)?;
        same!(qp.query()?.qp_state, IBV_QPS_SQE);
        qp.modify(IBV_QPS_RTS, &attributes, mask)?;
    }
    Ok(())
}

fn has_xrc(end: &End) -> Result<bool> {
    Ok(end.context.attributes()?.orig_attr.device_cap_flags & IBV_DEVICE_XRC != 0)
}

/// Every transition of every type of QP.
pub fn every_attribute(options: &Options) -> Result<()> {
    let end = End::open(options)?;
    let cqs = [&end.cq, &Cq::new(&end.context, 100)?];
    let srq = Srq::new(&end.pd, 20, 2)?;
    for (kind, srq, signal_all) in [
        (IBV_QPT_RC, None, false),
        (IBV_QPT_RC, Some(&srq), true),
        (IBV_QPT_UC, None, true),
        (IBV_QPT_UD, None, false),
        (IBV_QPT_UD, Some(&srq), false),
    ] {
        let sizes = srq.map_or(SIZES, |_| SENDS_ONLY);
        tour(
            &end,
            kind,
            &Qp::with_cqs(&end.pd, kind, cqs, srq, sizes, signal_all)?,
        )?;
    }
    if has_xrc(&end)? {
        let initiator = Qp::new(&end.pd, IBV_QPT_XRC_SEND, &end.cq, None, SENDS_ONLY)?;
        tour(&end, IBV_QPT_XRC_SEND, &initiator)?;
        tour(&end, IBV_QPT_XRC_RECV, &Xrcd::new(&end.context)?.target()?)?;
    }
    recover(&end, IBV_QPT_UC)?;
    recover(&end, IBV_QPT_UD)
}

/// Regions with each set of rights, SRQs of several shapes, and a group that grows and shrinks.
pub fn every_object(options: &Options) -> Result<()> {
    let end = End::open(options)?;
    for access in 0..IBV_ACCESS_MW_BIND << 1 {
        let writes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        if access & IBV_ACCESS_LOCAL_WRITE != 0 || !writes {
            Mr::new(&end.pd, &end.arena.buffer, access)
                .with_context(|| format!("rights {access:#x}"))?;
        }
    }
    for (max_wr, max_sge) in [(7, 1), (100, 4), (1000, 9)] {
        let srq = Srq::new(&end.pd, max_wr, max_sge)?;
        (0..5).try_for_each(|id| srq.receive(id, &[end.mr.sge(0..8)]))?;
        srq.arm(3)?;
        same!(srq.query()?.srq_limit, 3);
    }
    if has_xrc(&end)? {
        let attr = ibv_srq_attr {
            max_wr: 20,
            max_sge: 2,
            srq_limit: 0,
        };
        let srq = Xrcd::new(&end.context)?.srq(&end.pd, &end.cq, attr)?;
        srq.arm(3)?;
        srq.query()?;
    }
    let (group, members) = (
        crate::multicast::random_group(),
        [end.datagram_qp()?, end.datagram_qp()?, end.datagram_qp()?],
    );
    for member in [true, false] {
        for qp in &members {
            qp.set_member(group, crate::multicast::LID, member)?;
        }
    }
    Ok(())
}
