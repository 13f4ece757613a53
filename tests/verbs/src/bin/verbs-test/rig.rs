// SPDX-License-Identifier: GPL-2.0

//! Two ends to test between, each with memory whose every byte is accounted for.

use crate::Options;
use anyhow::{bail, ensure, Context as _, Result};
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use verbs::sys::*;
use verbs::{Buffer, Context, Cq, Mr, Pd, Qp, Srq, Work};

pub const PORT: u8 = 1;
pub const QKEY: u32 = 0x1122_3344;
pub const GRH: usize = 40;
pub const ARENA: usize = 128 << 10;
pub const DEPTH: u32 = 64;
pub const MAX_SGE: usize = 4;
pub const MAX_INLINE: usize = 200;
pub const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
pub const FULL_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS;

/// Fails unless two values are equal, and shows both.
#[macro_export]
macro_rules! same {
    ($found:expr, $wanted:expr) => {{
        let (found, wanted) = (&$found, &$wanted);
        anyhow::ensure!(
            found == wanted,
            "{}:{}: {} is {found:?}, not {wanted:?}",
            file!(),
            line!(),
            stringify!($found)
        );
    }};
}

pub fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(fastrand::u64(..)).fill(&mut bytes);
    bytes
}

/// Random memory, and a record of what it should hold.
pub struct Arena {
    pub buffer: Rc<Buffer>,
    expected: RefCell<Vec<u8>>,
}

impl Arena {
    pub fn new(buffer: Rc<Buffer>) -> Self {
        let bytes = random_bytes(buffer.size());
        buffer.write(0, &bytes);
        Self {
            buffer,
            expected: bytes.into(),
        }
    }

    /// Puts new random bytes in `ranges`, and returns them.
    pub fn fill(&self, ranges: &[Range<usize>]) -> Vec<u8> {
        let mut all = Vec::new();
        for range in ranges {
            let bytes = random_bytes(range.len());
            self.buffer.write(range.start, &bytes);
            self.expect_at(range.start, &bytes);
            all.extend(bytes);
        }
        all
    }

    /// Records that the card is to write `bytes` at `offset`.
    pub fn expect_at(&self, offset: usize, bytes: &[u8]) {
        self.expected.borrow_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Records that the card is to scatter `bytes` over `ranges`.
    pub fn expect(&self, ranges: &[Range<usize>], mut bytes: &[u8]) {
        for range in ranges {
            let (here, rest) = bytes.split_at(range.len().min(bytes.len()));
            self.expect_at(range.start, here);
            bytes = rest;
        }
    }

    /// Takes `range` as it is, where the specification leaves its contents open.
    pub fn accept(&self, range: Range<usize>) {
        self.expect_at(range.start, &self.buffer.read(range));
    }

    /// Compares every byte with the record.
    pub fn verify(&self) -> Result<()> {
        let (found, expected) = (
            self.buffer.read(0..self.buffer.size()),
            self.expected.borrow(),
        );
        if found != *expected {
            let wrong: Vec<_> = (0..found.len())
                .filter(|&at| found[at] != expected[at])
                .collect();
            let (first, last) = (wrong[0], wrong[wrong.len() - 1]);
            bail!(
                "{} wrong bytes in {first}..={last}; the first is {:#04x}, not {:#04x}",
                wrong.len(),
                found[first],
                expected[first]
            );
        }
        Ok(())
    }
}

/// One end: an open device with a domain, a completion queue and registered memory.
pub struct End {
    pub context: Context,
    pub pd: Pd,
    pub cq: Cq,
    pub arena: Arena,
    pub mr: Mr,
    pub port_number: u8,
    pub port: ibv_port_attr,
    pub gid_index: u8,
    pub gid: [u8; 16],
}

impl End {
    pub fn open(options: &Options) -> Result<Self> {
        Self::on_device(&options.device, options)
    }

    fn on_device(device: &str, options: &Options) -> Result<Self> {
        let (port_number, gid_index) = (options.port, options.gid_index);
        let context = Context::open(Some(device))?;
        let port = context.port(port_number)?;
        ensure!(
            port.state == IBV_PORT_ACTIVE,
            "{device} is not Active; is a subnet manager running, or its interface up?"
        );
        let gid = context.gid(port_number, gid_index.into()).ok();
        let gid = gid.filter(|gid| *gid != [0; 16]);
        let gid = gid.with_context(|| format!("{device} has no GID at index {gid_index}"))?;
        let pd = Pd::new(&context).context("ibv_alloc_pd")?;
        let cq = Cq::new(&context, 4 * DEPTH as i32).context("ibv_create_cq")?;
        let arena = Arena::new(Buffer::new(ARENA)?);
        let mr = Mr::new(&pd, &arena.buffer, FULL_ACCESS).context("ibv_reg_mr")?;
        Ok(Self {
            context,
            pd,
            cq,
            arena,
            mr,
            port_number,
            port,
            gid_index,
            gid,
        })
    }

    pub fn is_roce(&self) -> bool {
        u32::from(self.port.link_layer) == IBV_LINK_LAYER_ETHERNET
    }

    /// A queue pair in the Reset state.
    pub fn qp_on(&self, kind: ibv_qp_type, cq: &Cq, srq: Option<&Srq>) -> Result<Qp> {
        let (max_recv_wr, max_recv_sge) = if srq.is_some() {
            (0, 0)
        } else {
            (DEPTH, MAX_SGE as u32)
        };
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH,
            max_recv_wr,
            max_send_sge: MAX_SGE as u32,
            max_recv_sge,
            max_inline_data: MAX_INLINE as u32,
        };
        Qp::new(&self.pd, kind, cq, srq, cap).context("ibv_create_qp")
    }

    pub fn qp(&self, kind: ibv_qp_type) -> Result<Qp> {
        self.qp_on(kind, &self.cq, None)
    }

    /// A datagram queue pair that is ready to send.
    pub fn datagram_qp(&self) -> Result<Qp> {
        let qp = self.qp(IBV_QPT_UD)?;
        let attributes = ibv_qp_attr {
            port_num: self.port_number,
            qkey: QKEY,
            sq_psn: fastrand::u32(..1 << 24),
            ..Default::default()
        };
        qp.modify(
            IBV_QPS_INIT,
            &attributes,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        )?;
        qp.enter(IBV_QPS_RTR)?;
        qp.modify(IBV_QPS_RTS, &attributes, IBV_QP_SQ_PSN)?;
        Ok(qp)
    }

    pub fn sges(&self, ranges: &[Range<usize>]) -> Vec<ibv_sge> {
        ranges
            .iter()
            .map(|range| self.mr.sge(range.clone()))
            .collect()
    }

    /// The path to this end. RoCE has no LIDs, so there it is always global.
    pub fn path(&self) -> ibv_ah_attr {
        let mut path = ibv_ah_attr {
            dlid: self.port.lid,
            port_num: self.port_number,
            ..Default::default()
        };
        path.grh.sgid_index = self.gid_index;
        match self.is_roce() {
            true => global(path, self.gid),
            false => path,
        }
    }
}

/// Adds a global route header for `gid` to `path`.
pub fn global(path: ibv_ah_attr, gid: [u8; 16]) -> ibv_ah_attr {
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: gid },
        hop_limit: 1,
        ..path.grh
    };
    ibv_ah_attr {
        grh,
        is_global: 1,
        ..path
    }
}

/// The attribute masks of the moves to Init, RTR and RTS.
pub fn masks(kind: ibv_qp_type) -> [(ibv_qp_state, u32); 3] {
    let reliable = |mask| if kind == IBV_QPT_RC { mask } else { 0 };
    let receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    let retry = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    [
        (
            IBV_QPS_INIT,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        ),
        (
            IBV_QPS_RTR,
            receive | reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        ),
        (
            IBV_QPS_RTS,
            IBV_QP_SQ_PSN | reliable(retry | IBV_QP_MAX_QP_RD_ATOMIC),
        ),
    ]
}

/// `a` makes the requests, and `b` answers them.
pub struct Rig {
    pub a: End,
    pub b: End,
}

impl Rig {
    pub fn open(options: &Options) -> Result<Self> {
        let peer = options.peer.as_ref().unwrap_or(&options.device);
        Ok(Self {
            a: End::open(options)?,
            b: End::on_device(peer, options)?,
        })
    }

    /// The attributes that connect to `qp` on `end`.
    pub fn towards(end: &End, qp: &Qp) -> ibv_qp_attr {
        // The sequence numbers wrap early in the run.
        let psn = (1 << 24) - 20;
        ibv_qp_attr {
            port_num: end.port_number,
            qp_access_flags: REMOTE_ACCESS,
            path_mtu: IBV_MTU_1024,
            ah_attr: end.path(),
            dest_qp_num: qp.number,
            rq_psn: psn,
            sq_psn: psn,
            max_rd_atomic: 4,
            max_dest_rd_atomic: 4,
            min_rnr_timer: 12,
            timeout: 18,
            retry_cnt: 7,
            rnr_retry: 7,
            ..Default::default()
        }
    }

    /// Connects a queue pair of `a` and one of `b`, with attributes that `adjust` may change.
    pub fn join(
        &self,
        kind: ibv_qp_type,
        (a, b): (Qp, Qp),
        adjust: impl Fn(&mut ibv_qp_attr),
    ) -> Result<(Qp, Qp)> {
        for (qp, mut attributes) in [
            (&a, Self::towards(&self.b, &b)),
            (&b, Self::towards(&self.a, &a)),
        ] {
            adjust(&mut attributes);
            for (state, mask) in masks(kind) {
                qp.modify(state, &attributes, mask)
                    .with_context(|| format!("ibv_modify_qp to state {state}"))?;
            }
        }
        Ok((a, b))
    }

    pub fn connect_with(
        &self,
        kind: ibv_qp_type,
        adjust: impl Fn(&mut ibv_qp_attr),
    ) -> Result<(Qp, Qp)> {
        self.join(kind, (self.a.qp(kind)?, self.b.qp(kind)?), adjust)
    }

    pub fn reliable(&self) -> Result<(Qp, Qp)> {
        self.connect_with(IBV_QPT_RC, |_| {})
    }

    /// The place of message `id` in either arena.
    pub fn slot(id: u64) -> Range<usize> {
        let start = id as usize % (ARENA / 256) * 256;
        start..start + 100
    }

    /// A send of new bytes from slot `id`, which are expected in the same slot of `b`.
    pub fn message(&self, id: u64) -> Work<'static> {
        let slot = [Self::slot(id)];
        self.b.arena.expect(&slot, &self.a.arena.fill(&slot));
        Work::new(id, IBV_WR_SEND, &self.a.sges(&slot))
    }

    /// Where `b` receives message `id`.
    pub fn landing(&self, id: u64) -> [ibv_sge; 1] {
        [self.b.mr.sge(Self::slot(id))]
    }

    /// Sends one message from `a` to `b`, and checks it.
    pub fn exchange(&self, (a, b): &(Qp, Qp), id: u64) -> Result<()> {
        b.receive(id, &self.landing(id))?;
        a.send(self.message(id))?;
        self.a.cq.success(id)?;
        self.b.cq.success(id)?;
        self.verify()
    }

    /// Checks that `work` fails with `status` on a new connection, and changes no memory.
    pub fn refused(&self, work: Work<'_>, status: ibv_wc_status) -> Result<(Qp, Qp)> {
        let (a, b) = self.reliable()?;
        a.send(work)?;
        self.a.cq.expect(0, status)?;
        same!(a.query()?.qp_state, IBV_QPS_ERR);
        self.verify()?;
        Ok((a, b))
    }

    pub fn verify(&self) -> Result<()> {
        self.a.arena.verify().context("the requester's memory")?;
        self.b.arena.verify().context("the responder's memory")
    }
}
