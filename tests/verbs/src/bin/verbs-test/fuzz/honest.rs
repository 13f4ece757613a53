// SPDX-License-Identifier: GPL-2.0

//! Valid commands about the objects that a context has.

use crate::offer::{self, Offer};
use crate::rig::{masks, FULL_ACCESS, PORT};
use verbs::abi::*;
use verbs::sys::IBV_SRQ_LIMIT;
use verbs::uverbs::{Dialect, Plain};

/// The unit of the arena, and the size of an InfiniHost's page of doorbell records.
const PAGE: usize = 4096;
/// Where the card may write. It lies far from all else, so that a spoilt address misses that.
pub const ARENA: std::ops::Range<u64> = 0x2000_0000_0000..0x2000_0000_0000 + 256 * PAGE as u64;
/// The pages at its start that hold doorbell records.
const RECORD_PAGES: u64 = 4;

/// The providers make address handles without the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pd,
    Mr,
    Mw,
    Cq,
    Qp,
    Srq,
    Xrcd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Create(Kind),
    Destroy(Kind),
    CreateXrcSrq,
    Reregister,
    Resize,
    ModifyQp,
    QueryQp,
    ArmSrq,
    QuerySrq,
    Attach,
    Detach,
}

impl Verb {
    /// Those that a card has, in an order in which each can succeed.
    pub fn all(dialect: Dialect) -> Vec<Self> {
        use {Kind::*, Verb::*};
        let connectx = |verbs: &'static [Self]| verbs.iter().filter(|_| !dialect.is_infinihost());
        let mut all = Vec::from([Pd, Mr, Cq, Qp, Srq].map(Create));
        all.extend(connectx(&[
            Create(Mw),
            Create(Xrcd),
            CreateXrcSrq,
            Reregister,
        ]));
        all.extend([
            Resize, ModifyQp, ModifyQp, ModifyQp, QueryQp, ArmSrq, QuerySrq,
        ]);
        // `Destroy` takes any object of its kind, so both SRQs must go before the XRC domain.
        all.extend([Attach, Detach, Destroy(Srq)]);
        all.extend(connectx(&[Destroy(Srq), Destroy(Xrcd), Destroy(Mw)]));
        all.extend([Qp, Cq, Mr, Pd].map(Destroy));
        all
    }
}

#[derive(Clone, Copy, Default)]
pub struct Object {
    pub handle: u32,
    /// A domain's number or a region's key.
    pub number: u32,
    /// A region's domain.
    pub pd: u32,
    /// The transitions that a queue pair has made.
    pub steps: usize,
    pub datagram: bool,
}

/// A command, ready to be spoilt.
pub struct Call {
    pub command: u32,
    /// With room for the reply's address, if it has a reply.
    pub request: Vec<u8>,
    pub driver_data: Vec<u8>,
    /// The lengths of the core's reply and of the driver's.
    pub reply: [usize; 2],
    /// The object that it is about, or the start of the new one.
    pub subject: Object,
}

/// The objects of a context, by [`Kind`].
#[derive(Default)]
pub struct Objects([Vec<Object>; 7]);

fn queue_address() -> u64 {
    ARENA.start + fastrand::u64(RECORD_PAGES..128) * PAGE as u64
}

impl Objects {
    fn pick(&self, kind: Kind) -> Option<Object> {
        fastrand::choice(&self.0[kind as usize]).copied()
    }

    fn count(&self, kind: Kind) -> usize {
        self.0[kind as usize].len()
    }

    /// Takes note of a call that succeeded.
    pub fn learn(&mut self, verb: Verb, subject: Object, core: &[u8], driver: &[u8]) {
        let new = |number: &[u8]| Object {
            handle: u32::from_prefix(core),
            number: u32::from_prefix(number),
            ..subject
        };
        let of = |kind| kind as usize;
        match verb {
            Verb::Create(Kind::Mr) => self.0[of(Kind::Mr)].push(new(core.get(4..).unwrap_or(&[]))),
            Verb::Create(kind) => self.0[of(kind)].push(new(driver)),
            Verb::CreateXrcSrq => self.0[of(Kind::Srq)].push(new(driver)),
            Verb::Destroy(kind) => self.0[of(kind)].retain(|old| old.handle != subject.handle),
            Verb::ModifyQp => self.0[of(Kind::Qp)]
                .iter_mut()
                .filter(|qp| qp.handle == subject.handle)
                .for_each(|qp| qp.steps = (subject.steps + 1) % 5),
            _ => {}
        }
    }

    /// `None` if an object that the verb needs is missing.
    pub fn call(&self, verb: Verb, dialect: Dialect) -> Option<Call> {
        let region = || self.pick(Kind::Mr);
        let (buf_addr, index) = (
            queue_address(),
            fastrand::u32(..RECORD_PAGES as u32 * 256) * 2,
        );
        let record = ARENA.start + u64::from(index) * 8;
        let offer = |lkey, pdn| Offer {
            pdn,
            lkey,
            buffer: buf_addr,
            doorbell: if dialect.is_infinihost() {
                record & !(PAGE as u64 - 1)
            } else {
                record
            },
            doorbell_index: index,
            log_blocks: 6,
            log_stride: 7,
        };
        // The reply's address, then a handle.
        let about = |object: Object| [0, u64::from(object.handle)].map(u64::to_ne_bytes).concat();
        let mut subject = Object::default();

        let (command, request, driver_data, reply) = match verb {
            Verb::Create(Kind::Pd) => (IB_USER_VERBS_CMD_ALLOC_PD, vec![0; 8], vec![], [4, 8]),
            Verb::Create(Kind::Mr) => {
                subject.pd = self.pick(Kind::Pd)?.handle;
                let request = ib_uverbs_reg_mr {
                    start: buf_addr,
                    length: fastrand::u64(4..32) * PAGE as u64,
                    pd_handle: subject.pd,
                    access_flags: FULL_ACCESS,
                    ..Default::default()
                };
                let data = offer::region(dialect);
                (
                    IB_USER_VERBS_CMD_REG_MR,
                    request.bytes().into(),
                    data,
                    [12, 0],
                )
            }
            Verb::Create(Kind::Mw) => {
                let request = ib_uverbs_alloc_mw {
                    pd_handle: self.pick(Kind::Pd)?.handle,
                    mw_type: 1,
                    ..Default::default()
                };
                (
                    IB_USER_VERBS_CMD_ALLOC_MW,
                    request.bytes().into(),
                    vec![],
                    [8, 0],
                )
            }
            Verb::Create(Kind::Cq) => {
                let region = region()?;
                let pds = &self.0[Kind::Pd as usize];
                let request = ib_uverbs_create_cq {
                    cqe: fastrand::u32(1..64),
                    comp_channel: -1,
                    ..Default::default()
                };
                let pdn = pds.iter().find(|pd| pd.handle == region.pd)?.number;
                let data = offer(region.number, pdn).cq(dialect);
                (
                    IB_USER_VERBS_CMD_CREATE_CQ,
                    request.bytes().into(),
                    data,
                    [8, 8],
                )
            }
            Verb::Create(Kind::Qp) => {
                let (region, cq) = (region()?, self.pick(Kind::Cq)?.handle);
                let srq = self.pick(Kind::Srq).filter(|_| fastrand::u8(..4) == 0);
                // The first is one that can join a multicast group.
                subject.datagram = self.count(Kind::Qp) == 0 || fastrand::u8(..3) == 0;
                let request = ib_uverbs_create_qp {
                    pd_handle: region.pd,
                    send_cq_handle: cq,
                    recv_cq_handle: cq,
                    srq_handle: srq.unwrap_or_default().handle,
                    is_srq: srq.is_some().into(),
                    max_send_wr: 16,
                    max_recv_wr: if srq.is_some() { 0 } else { 16 },
                    max_send_sge: 1,
                    max_recv_sge: srq.is_none().into(),
                    qp_type: if subject.datagram {
                        IB_UVERBS_QPT_UD
                    } else {
                        IB_UVERBS_QPT_RC
                    } as u8,
                    ..Default::default()
                };
                let data = offer(region.number, 0).qp(dialect, request.max_recv_wr);
                (
                    IB_USER_VERBS_CMD_CREATE_QP,
                    request.bytes().into(),
                    data,
                    [32, offer::qp_reply(dialect)],
                )
            }
            Verb::Create(Kind::Srq) => {
                let region = region()?;
                let request = ib_uverbs_create_srq {
                    pd_handle: region.pd,
                    max_wr: 15,
                    max_sge: 1,
                    ..Default::default()
                };
                let data = offer(region.number, 0).srq(dialect);
                (
                    IB_USER_VERBS_CMD_CREATE_SRQ,
                    request.bytes().into(),
                    data,
                    [16, 8],
                )
            }
            Verb::CreateXrcSrq => {
                let request = ib_uverbs_create_xsrq {
                    srq_type: IB_UVERBS_SRQT_XRC,
                    pd_handle: self.pick(Kind::Pd)?.handle,
                    xrcd_handle: self.pick(Kind::Xrcd)?.handle,
                    cq_handle: self.pick(Kind::Cq)?.handle,
                    max_wr: 15,
                    max_sge: 1,
                    ..Default::default()
                };
                (
                    IB_USER_VERBS_CMD_CREATE_XSRQ,
                    request.bytes().into(),
                    offer(0, 0).srq(dialect),
                    [16, 8],
                )
            }
            Verb::Create(Kind::Xrcd) => {
                let request = ib_uverbs_open_xrcd {
                    fd: u32::MAX,
                    oflags: rustix::fs::OFlags::CREATE.bits(),
                    ..Default::default()
                };
                (
                    IB_USER_VERBS_CMD_OPEN_XRCD,
                    request.bytes().into(),
                    vec![],
                    [4, 0],
                )
            }
            Verb::Destroy(kind) => {
                subject = self.pick(kind)?;
                let (command, room) = match kind {
                    Kind::Pd => (IB_USER_VERBS_CMD_DEALLOC_PD, 0),
                    Kind::Mr => (IB_USER_VERBS_CMD_DEREG_MR, 0),
                    Kind::Mw => (IB_USER_VERBS_CMD_DEALLOC_MW, 0),
                    Kind::Cq => (IB_USER_VERBS_CMD_DESTROY_CQ, 8),
                    Kind::Qp => (IB_USER_VERBS_CMD_DESTROY_QP, 4),
                    Kind::Srq => (IB_USER_VERBS_CMD_DESTROY_SRQ, 4),
                    Kind::Xrcd => (IB_USER_VERBS_CMD_CLOSE_XRCD, 0),
                };
                let request = about(subject).split_off(if room == 0 { 8 } else { 0 });
                (command, request, vec![], [room, 0])
            }
            Verb::Reregister => {
                let request = ib_uverbs_rereg_mr {
                    mr_handle: region()?.handle,
                    // The translation, the access rights, or both.
                    flags: [1, 4, 5][fastrand::usize(..3)],
                    start: buf_addr,
                    hca_va: buf_addr,
                    length: fastrand::u64(1..64 * PAGE as u64),
                    access_flags: FULL_ACCESS,
                    ..Default::default()
                };
                (
                    IB_USER_VERBS_CMD_REREG_MR,
                    request.bytes().into(),
                    vec![],
                    [8, 0],
                )
            }
            Verb::Resize => {
                let request = ib_uverbs_resize_cq {
                    cq_handle: self.pick(Kind::Cq)?.handle,
                    cqe: fastrand::u32(64..128),
                    ..Default::default()
                };
                let data = offer(region()?.number, 0).resized_cq(dialect);
                (
                    IB_USER_VERBS_CMD_RESIZE_CQ,
                    request.bytes().into(),
                    data,
                    [8, 0],
                )
            }
            Verb::ModifyQp => {
                subject = self.pick(Kind::Qp)?;
                (
                    IB_USER_VERBS_CMD_MODIFY_QP,
                    next_state(subject).bytes().into(),
                    vec![],
                    [0, 0],
                )
            }
            Verb::QueryQp => {
                let room = size_of::<ib_uverbs_query_qp_resp>();
                (
                    IB_USER_VERBS_CMD_QUERY_QP,
                    about(self.pick(Kind::Qp)?),
                    vec![],
                    [room, 0],
                )
            }
            Verb::ArmSrq => {
                let request = ib_uverbs_modify_srq {
                    srq_handle: self.pick(Kind::Srq)?.handle,
                    attr_mask: IBV_SRQ_LIMIT,
                    srq_limit: fastrand::u32(..8),
                    ..Default::default()
                };
                (
                    IB_USER_VERBS_CMD_MODIFY_SRQ,
                    request.bytes().into(),
                    vec![],
                    [0, 0],
                )
            }
            Verb::QuerySrq => (
                IB_USER_VERBS_CMD_QUERY_SRQ,
                about(self.pick(Kind::Srq)?),
                vec![],
                [16, 0],
            ),
            Verb::Attach | Verb::Detach => {
                let qp = self.pick(Kind::Qp)?;
                let mut request = ib_uverbs_attach_mcast {
                    qp_handle: qp.handle,
                    mlid: crate::multicast::LID,
                    ..Default::default()
                };
                (request.gid[0], request.gid[15]) = (0xff, qp.handle as u8 % 4);
                let command = match verb {
                    Verb::Attach => IB_USER_VERBS_CMD_ATTACH_MCAST,
                    _ => IB_USER_VERBS_CMD_DETACH_MCAST,
                };
                (command, request.bytes().into(), vec![], [0, 0])
            }
        };
        Some(Call {
            command,
            request,
            driver_data,
            reply,
            subject,
        })
    }
}

/// Takes a queue pair a step on its way through Init, RTR, RTS and Error, and back to Reset.
fn next_state(qp: Object) -> ib_uverbs_modify_qp {
    use verbs::sys::*;
    let datagram = [
        (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
        (IBV_QPS_RTR, 0),
        (IBV_QPS_RTS, IBV_QP_SQ_PSN),
    ];
    let up = if qp.datagram {
        datagram
    } else {
        masks(IBV_QPT_RC)
    };
    let (state, mask) = [&up[..], &[(IBV_QPS_ERR, 0), (IBV_QPS_RESET, 0)]].concat()[qp.steps];
    let mut request = ib_uverbs_modify_qp {
        qp_handle: qp.handle,
        attr_mask: mask | IBV_QP_STATE,
        qp_state: state as u8,
        port_num: PORT,
        path_mtu: IBV_MTU_1024 as u8,
        max_rd_atomic: 1,
        max_dest_rd_atomic: 1,
        ..Default::default()
    };
    (request.dest.dlid, request.dest.port_num) = (1, PORT);
    // RoCE needs a global route, and finds the MAC address in a link-local GID.
    request.dest.is_global = 1;
    request.dest.dgid = 0xfe80_0000_0000_0000_0200_5eff_fe00_5302_u128.to_be_bytes();
    request
}
