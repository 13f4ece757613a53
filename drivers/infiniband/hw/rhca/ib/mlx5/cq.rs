// SPDX-License-Identifier: GPL-2.0

//! The verbs on mlx5's completion queues (CQs), and what its CQEs say.

use super::{
    context::{pin_record, pin_ring, User},
    Mlx5Device,
};
use crate::{
    hw::mlx5::{self, Cqes, Mlx5, PageList, Record, Sq},
    ib::{
        completion::{log_cq_size, sent, PolledCqe, RECEIVED},
        datapath::{DataPath, Poller, WorkQueues},
        flush::Flushable,
        pinned::Pinned,
        record_pages::UserRecord,
        reply_number,
    },
    prelude::*,
    queue::{ring::Place, ArmRequest, CountedRq, CountedSrq, Doorbells, Ring},
    util::Listed,
};
use core::mem::offset_of;
use prm::{
    mlx5::{self as hw, CqContext, Cqe, CqeOpcode, CqeStride, ErrorCqe},
    wqe::SendOpcode,
};
use rdma::{
    cq::{
        Completion, CompletionFlags, CompletionQueues, Completions, CqInit, Entry, Opcode, Status,
    },
    mr::Access,
    qp_attr::QpType,
};
use rhca_uapi::mlx5 as abi;

/// What a successful receive says.
#[inline(always)]
fn received(cqe: &Cqe) -> Completion {
    let checked = CompletionFlags::CHECKSUM_OK.when(cqe.l3_ok && cqe.l4_ok);
    let (mut opcode, mut status) = (Opcode::Recv, Status::Success);
    let flags = match cqe.tail.opcode {
        CqeOpcode::SEND => checked,
        CqeOpcode::SEND_IMM => CompletionFlags::IMMEDIATE,
        CqeOpcode::SEND_INVALIDATE => CompletionFlags::INVALIDATE,
        CqeOpcode::RDMA_WRITE_IMM => {
            opcode = Opcode::RecvWrite;
            CompletionFlags::IMMEDIATE
        }
        _ => {
            status = Status::General;
            CompletionFlags::NONE
        }
    };
    Completion {
        status,
        opcode,
        flags: flags | CompletionFlags::GRH.when(cqe.grh != 0),
        length: cqe.byte_count,
        extra: cqe.immediate,
        source_qpn: cqe.source_qpn,
        source_lid: cqe.slid,
        sl: cqe.sl,
        path_bits: cqe.path_bits,
        ..RECEIVED
    }
}

impl DataPath for Mlx5 {
    type Cqes = Cqes;
    type CqRecords = Record;
    type Sq = Sq;
    type Rq = CountedRq;
    type SrqQueue = CountedSrq;
    type SendState = ();

    #[inline(always)]
    fn parse_cqe(entry: &[u8; Cqe::SIZE]) -> PolledCqe {
        let cqe = Cqe::decode(entry);
        let is_send = matches!(
            cqe.tail.opcode,
            CqeOpcode::REQUESTER | CqeOpcode::REQUESTER_ERROR
        );
        let has_failed = matches!(
            cqe.tail.opcode,
            CqeOpcode::REQUESTER_ERROR | CqeOpcode::RESPONDER_ERROR
        );
        let error = ErrorCqe::decode(entry);
        PolledCqe {
            qpn: cqe.tail.qpn,
            is_send,
            wqe: cqe.tail.wqe_counter.into(),
            error: has_failed.then_some((error.syndrome, error.vendor_syndrome)),
        }
    }

    /// A CQE does not say what a UMR did.
    #[inline(always)]
    fn sent(entry: &[u8; Cqe::SIZE], queues: &WorkQueues<Self>) -> Completion {
        let Cqe {
            tail, byte_count, ..
        } = Cqe::decode(entry);
        let opcode = match tail.send_opcode {
            hw::UMR if queues.sq.invalidated(tail.wqe_counter.into()) => {
                SendOpcode::LOCAL_INVALIDATE
            }
            hw::UMR => SendOpcode::FAST_REGISTER,
            opcode => opcode,
        };
        sent(opcode, byte_count)
    }

    #[inline(always)]
    fn received(entry: &[u8; Cqe::SIZE]) -> Completion {
        received(&Cqe::decode(entry))
    }

    /// A CQE has a MAD's P_Key in place of its index.
    #[inline(always)]
    fn amend_receive(place: &Place<'_, Cqes>, queues: &WorkQueues<Self>, mut entry: Entry<'_>) {
        let setup = &queues.setup;
        if setup.kind == QpType::Gsi {
            entry.set_pkey(
                setup.special_port,
                Cqe::decode(&place.read()).immediate as u16,
            );
        }
    }

    #[inline(always)]
    fn doorbells(&self) -> &Doorbells {
        &self.doorbells
    }

    #[inline(always)]
    fn update_cq(&self, _cqn: u32, record: &Record, consumer: u32, _freed: u32) -> Result {
        mlx5::Cq::update(record, consumer)
    }

    #[inline(always)]
    fn arm_cq(&self, cqn: u32, record: &Record, request: ArmRequest) -> Result<bool> {
        mlx5::Cq::arm(self, cqn, record, request)
    }
}

/// The ring of a process's CQ, and log2 of its size.
type UserRing = (Pinned, u8);

enum Backing {
    User {
        ring: Pin<KBox<Mutex<UserRing>>>,
        _record: UserRecord,
    },
    Kernel(Arc<Poller<Mlx5>>),
}

pub(crate) struct Cq {
    // In teardown order.
    _flushed: Option<Listed<dyn Flushable>>,
    cq: mlx5::Cq,
    backing: Backing,
    pub(super) stride: CqeStride,
}

impl Cq {
    pub(super) fn cqn(&self) -> u32 {
        self.cq.cqn()
    }

    /// It fails for a process's CQ.
    #[inline(always)]
    pub(super) fn poller(&self) -> Result<&Arc<Poller<Mlx5>>> {
        match &self.backing {
            Backing::Kernel(poller) => Ok(poller),
            Backing::User { .. } => Err(EINVAL),
        }
    }
}

/// The code for CQEs that are `size` bytes apart.
fn stride(size: u32) -> Result<CqeStride> {
    match size {
        64 => Ok(CqeStride::BYTES_64),
        128 => Ok(CqeStride::BYTES_128),
        _ => Err(EINVAL),
    }
}

impl Mlx5Device {
    fn new_cq(&self, init: &CqInit, context: CqContext, pages: &PageList) -> Result<mlx5::Cq> {
        let events = (&*self.owners, init.vector as usize);
        mlx5::Cq::new(&self.hw, events, context, pages, init.handle.clone())
    }

    fn user_cq(&self, init: &CqInit, mut context: CqContext, user: &User<'_>) -> Result<Cq> {
        let offer: abi::CreateCq = user.data.read_at_least(offset_of!(abi::CreateCq, flags))?;
        if offer.cqe_comp_en != 0 || offer.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        (context.stride, context.uar) = (stride(offer.cqe_size)?, user.context.uar(0)?);
        let place = (
            offer.buf_addr,
            u64::from(offer.cqe_size) << context.log_size,
        );
        let (ring, pages) = pin_ring(&self.hw, user, place, Access::LOCAL_WRITE)?;
        let ring = KBox::pin_init(new_mutex!((ring, context.log_size)), GFP_KERNEL)?;
        let (_record, record) = pin_record(&self.hw, user, offer.db_addr)?;
        let cq = Cq {
            _flushed: None,
            cq: self.new_cq(init, CqContext { record, ..context }, &pages)?,
            backing: Backing::User { ring, _record },
            stride: context.stride,
        };
        reply_number(user.data, cq.cqn())?;
        Ok(cq)
    }

    fn kernel_cq(&self, init: &CqInit, mut context: CqContext) -> Result<Cq> {
        let hw = &*self.hw;
        let ring = Ring::new(1 << context.log_size, Cqe::SIZE, |size| hw.buffer(size))?;
        // After a failure this outlives the CQ.
        let (memory, record) = (ring.memory.clone(), mlx5::Cq::new_record(hw)?);
        (context.uar, context.record) = (hw.uar.number(), record.dma_address()?);
        let cq = self.new_cq(init, context, &PageList::of_buffer(&memory)?)?;
        let poller = Poller::new(cq.cqn(), ring, record, init.handle.clone())?;
        Ok(Cq {
            _flushed: Some(self.events.flusher.list(cq.cqn(), poller.clone())?),
            cq,
            backing: Backing::Kernel(poller),
            stride: context.stride,
        })
    }
}

impl CompletionQueues for Mlx5Device {
    type Cq = Cq;

    fn create_cq(&self, init: CqInit, user: Option<User<'_>>) -> Result<(Cq, u32)> {
        let caps = &self.hw.caps;
        if (init.timestamps && caps.general.clock_khz == 0)
            || (init.ignores_overrun && !caps.general.cq_ignore_overrun)
        {
            return Err(EOPNOTSUPP);
        }
        let context = CqContext {
            ignore_overrun: init.ignores_overrun,
            log_size: log_cq_size(caps.limits.max_cqes, init.entries)?,
            ..Default::default()
        };
        let cq = match &user {
            Some(user) => self.user_cq(&init, context, user)?,
            None => self.kernel_cq(&init, context)?,
        };
        Ok((cq, (1 << context.log_size) - 1))
    }

    fn resize_cq(&self, cq: &Cq, entries: u32, user: User<'_>) -> Result<u32> {
        if !self.hw.caps.general.cq_resize {
            return Err(EOPNOTSUPP);
        }
        let log_size = log_cq_size(self.hw.caps.limits.max_cqes, entries)?;
        let Backing::User { ring, .. } = &cq.backing else {
            return Err(EINVAL);
        };
        let old = &mut *ring.lock();
        if log_size != old.1 {
            let offer: abi::ResizeCq = user.data.read()?;
            if stride(offer.cqe_size.into())? != cq.stride {
                return Err(EINVAL);
            }
            let place = (offer.buf_addr, u64::from(offer.cqe_size) << log_size);
            let (ring, pages) = pin_ring(&self.hw, &user, place, Access::LOCAL_WRITE)?;
            cq.cq.resize(log_size, cq.stride, &pages)?;
            *old = (ring, log_size);
        }
        Ok((1 << log_size) - 1)
    }

    fn moderate_cq(&self, cq: &Cq, count: u16, period: u16) -> Result {
        cq.cq.moderate(count, period)
    }

    #[inline(always)]
    fn poll_cq(&self, cq: &Cq, out: &mut Completions<'_>) -> Result {
        cq.poller()?.poll(&self.hw, out);
        Ok(())
    }

    #[inline(always)]
    fn arm_cq(&self, cq: &Cq, solicited_only: bool) -> Result {
        cq.poller()?.arm(&self.hw, self, solicited_only)
    }
}
