// SPDX-License-Identifier: GPL-2.0

//! What a program can put in a command's driver data without libibverbs. Each hostile command
//! differs in one respect from an honest one, which must succeed.

use crate::offer::{self, Offer};
use crate::rig::FULL_ACCESS;
use crate::Options;
use anyhow::{ensure, Context, Result};
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use verbs::abi::*;
use verbs::uverbs::{device_node, Attribute, Dialect, Plain, Uverbs};
use verbs::{page_size, Buffer};

/// An address at which nothing is mapped.
const UNMAPPED: u64 = 0x1000_0000_0000;

/// All that a queue's command can say.
#[derive(Clone, Copy)]
struct Queue {
    entries: u32,
    scatter: u32,
    inline: u32,
    vector: u32,
    offer: Offer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Cq,
    Qp,
    Srq,
}

const ALL: &[Kind] = &[Kind::Cq, Kind::Qp, Kind::Srq];

/// A user context with a domain, registered memory and a completion queue.
struct User {
    device: Uverbs,
    /// A page of doorbell records, then the queues' memory.
    memory: Rc<Buffer>,
    pd: u32,
    pdn: u32,
    lkey: u32,
    cq: u32,
    doorbells_used: Cell<u32>,
    /// The error that a refusal must give, if it matters.
    refusal: Option<io::ErrorKind>,
}

impl User {
    fn open(options: &Options) -> Result<Self> {
        let device = Uverbs::open(&device_node(&options.device)?)?;
        let memory = Buffer::new(32 * page_size())?;
        let (pd, pdn): (ib_uverbs_alloc_pd_resp, _) = device
            .command(
                IB_USER_VERBS_CMD_ALLOC_PD,
                &ib_uverbs_alloc_pd::default(),
                &[],
                8,
            )
            .context("alloc_pd")?;
        let request = ib_uverbs_reg_mr {
            start: memory.address() + page_size() as u64,
            length: (memory.size() - page_size()) as u64,
            pd_handle: pd.pd_handle,
            access_flags: FULL_ACCESS,
            ..Default::default()
        };
        let driver_data = &offer::region(device.dialect);
        let (mr, _): (ib_uverbs_reg_mr_resp, _) = device
            .command(IB_USER_VERBS_CMD_REG_MR, &request, driver_data, 0)
            .context("reg_mr")?;
        let (pd, pdn, lkey) = (pd.pd_handle, u32::from_prefix(&pdn), mr.lkey);
        let mut user = Self {
            device,
            memory,
            pd,
            pdn,
            lkey,
            cq: 0,
            doorbells_used: 0.into(),
            refusal: None,
        };
        user.cq = user.create_cq(&user.honest()).context("create_cq")?;
        Ok(user)
    }

    fn honest(&self) -> Queue {
        Queue {
            entries: 15,
            scatter: 1,
            inline: 0,
            vector: 0,
            offer: Offer {
                pdn: self.pdn,
                lkey: self.lkey,
                buffer: self.memory.address() + page_size() as u64,
                doorbell: self.memory.address(),
                doorbell_index: self.doorbells_used.replace(self.doorbells_used.get() + 2),
                log_blocks: 6,
                log_stride: 6,
            },
        }
    }

    fn create<R: Plain>(
        &self,
        command: u32,
        request: &impl Plain,
        driver_data: &[u8],
        room: usize,
    ) -> io::Result<R> {
        Ok(self.device.command(command, request, driver_data, room)?.0)
    }

    fn create_cq(&self, queue: &Queue) -> io::Result<u32> {
        let request = ib_uverbs_create_cq {
            cqe: queue.entries,
            comp_vector: queue.vector,
            comp_channel: -1,
            ..Default::default()
        };
        let data = queue.offer.cq(self.device.dialect);
        let reply: ib_uverbs_create_cq_resp =
            self.create(IB_USER_VERBS_CMD_CREATE_CQ, &request, &data, 8)?;
        Ok(reply.cq_handle)
    }

    fn create_qp(&self, queue: &Queue) -> io::Result<ib_uverbs_create_qp_resp> {
        let request = ib_uverbs_create_qp {
            pd_handle: self.pd,
            send_cq_handle: self.cq,
            recv_cq_handle: self.cq,
            max_send_wr: queue.entries,
            max_recv_wr: queue.entries,
            max_send_sge: queue.scatter,
            max_recv_sge: queue.scatter,
            max_inline_data: queue.inline,
            qp_type: IB_UVERBS_QPT_RC as u8,
            ..Default::default()
        };
        let dialect = self.device.dialect;
        let data = queue.offer.qp(dialect, queue.entries.saturating_add(1));
        self.create(
            IB_USER_VERBS_CMD_CREATE_QP,
            &request,
            &data,
            offer::qp_reply(dialect),
        )
    }

    fn create_srq(&self, queue: &Queue) -> io::Result<ib_uverbs_create_srq_resp> {
        let request = ib_uverbs_create_srq {
            pd_handle: self.pd,
            max_wr: queue.entries,
            max_sge: queue.scatter,
            ..Default::default()
        };
        let data = queue.offer.srq(self.device.dialect);
        self.create(IB_USER_VERBS_CMD_CREATE_SRQ, &request, &data, 8)
    }

    /// Makes a queue by ioctl, with an honest command and the `extra` attribute.
    fn create_by_ioctl(&self, kind: Kind, extra: Option<Attribute<'_>>) -> io::Result<()> {
        let queue = self.honest();
        let (zero, one, fifteen) = (0u64, 1u32, queue.entries);
        let (rc, basic) = (u64::from(IB_UVERBS_QPT_RC), u64::from(IB_UVERBS_SRQT_BASIC));
        let cap = ib_uverbs_qp_cap {
            max_send_wr: queue.entries,
            max_recv_wr: queue.entries,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let dialect = self.device.dialect;
        let data = match kind {
            Kind::Cq => queue.offer.cq(dialect),
            Kind::Qp => queue.offer.qp(dialect, queue.entries + 1),
            Kind::Srq => queue.offer.srq(dialect),
        };
        let (mut first, mut second, mut reply) = ([0; 4], [0; 4], [0; 8]);
        let mut granted = [0; size_of::<ib_uverbs_qp_cap>()];
        let (object, method, mut attributes) = match kind {
            Kind::Cq => (
                UVERBS_OBJECT_CQ,
                UVERBS_METHOD_CQ_CREATE,
                vec![
                    Attribute::handle(UVERBS_ATTR_CREATE_CQ_HANDLE, 0),
                    Attribute::input(UVERBS_ATTR_CREATE_CQ_CQE, fifteen.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, zero.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, queue.vector.bytes()),
                    Attribute::output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &mut first),
                ],
            ),
            Kind::Qp => (
                UVERBS_OBJECT_QP,
                UVERBS_METHOD_QP_CREATE,
                vec![
                    Attribute::handle(UVERBS_ATTR_CREATE_QP_HANDLE, 0),
                    Attribute::handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE, self.pd),
                    Attribute::handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, self.cq),
                    Attribute::handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, self.cq),
                    Attribute::input(UVERBS_ATTR_CREATE_QP_USER_HANDLE, zero.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_QP_CAP, cap.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_QP_TYPE, rc.bytes()),
                    Attribute::output(UVERBS_ATTR_CREATE_QP_RESP_CAP, &mut granted),
                    Attribute::output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, &mut first),
                ],
            ),
            Kind::Srq => (
                UVERBS_OBJECT_SRQ,
                UVERBS_METHOD_SRQ_CREATE,
                vec![
                    Attribute::handle(UVERBS_ATTR_CREATE_SRQ_HANDLE, 0),
                    Attribute::handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, self.pd),
                    Attribute::input(UVERBS_ATTR_CREATE_SRQ_TYPE, basic.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, zero.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_SRQ_MAX_WR, fifteen.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_SRQ_MAX_SGE, one.bytes()),
                    Attribute::input(UVERBS_ATTR_CREATE_SRQ_LIMIT, one.bytes()),
                    Attribute::output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &mut first),
                    Attribute::output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &mut second),
                ],
            ),
        };
        attributes.push(Attribute::input(UVERBS_ATTR_UHW_IN, &data));
        attributes.push(Attribute::output(UVERBS_ATTR_UHW_OUT, &mut reply));
        attributes.extend(extra);
        self.device.ioctl(object, method, attributes)
    }

    /// Resizes the completion queue of an InfiniHost.
    fn resize_cq(&self, lkey: u32) -> io::Result<()> {
        let request = ib_uverbs_resize_cq {
            cq_handle: self.cq,
            cqe: 63,
            ..Default::default()
        };
        let driver_data = mthca_resize_cq { lkey, reserved: 0 };
        self.device
            .command::<ib_uverbs_resize_cq_resp>(
                IB_USER_VERBS_CMD_RESIZE_CQ,
                &request,
                driver_data.bytes(),
                0,
            )
            .map(drop)
    }

    fn attempt(&self, kind: Kind, queue: &Queue) -> io::Result<()> {
        match kind {
            Kind::Cq => self.create_cq(queue).map(drop),
            Kind::Qp => self.create_qp(queue).map(drop),
            Kind::Srq => self.create_srq(queue).map(drop),
        }
    }

    /// Checks that each of `kinds` is refused once `spoil` has changed its honest command.
    fn refuses(&self, kinds: &[Kind], what: &str, spoil: impl Fn(&mut Queue)) -> Result<()> {
        for &kind in kinds {
            let mut queue = self.honest();
            spoil(&mut queue);
            let error = self.attempt(kind, &queue).err();
            let error = error.with_context(|| format!("a {kind:?} with {what} was accepted"))?;
            ensure!(
                self.refusal.is_none_or(|wanted| error.kind() == wanted),
                "a {kind:?} with {what} gave: {error}"
            );
        }
        Ok(())
    }

    fn still_works(&self) -> Result<()> {
        ALL.iter().try_for_each(|&kind| {
            self.attempt(kind, &self.honest())
                .with_context(|| format!("an honest {kind:?}"))
        })
    }
}

pub fn honest(options: &Options) -> Result<()> {
    let user = User::open(options)?;
    if user.device.dialect.is_infinihost() {
        user.resize_cq(user.lkey).context("an honest resize")?;
    }
    user.still_works()
}

/// Only InfiniHost's ABI lets a program name a domain or a region by its number on the card.
pub fn foreign(options: &Options) -> Result<()> {
    let (victim, user) = (User::open(options)?, User::open(options)?);
    user.refuses(ALL, "another process's key", |queue| {
        queue.offer.lkey = victim.lkey
    })?;
    user.refuses(ALL, "a key that was never given", |queue| {
        queue.offer.lkey ^= 0x00a5_5a00
    })?;
    user.refuses(&[Kind::Cq], "another process's domain", |queue| {
        queue.offer.pdn = victim.pdn
    })?;
    user.refuses(&[Kind::Cq], "another process's domain and key", |queue| {
        (queue.offer.pdn, queue.offer.lkey) = (victim.pdn, victim.lkey)
    })?;
    // The lowest numbers are the kernel's.
    for pdn in (0..8).chain([u32::MAX]).filter(|&pdn| pdn != user.pdn) {
        user.refuses(&[Kind::Cq], &format!("domain {pdn}"), |queue| {
            queue.offer.pdn = pdn
        })?;
    }
    ensure!(
        user.resize_cq(victim.lkey).is_err(),
        "a resize into another process's region was accepted"
    );
    user.still_works()
}

pub fn doorbells(options: &Options) -> Result<()> {
    let user = User::open(options)?;
    if user.device.dialect == Dialect::MemFree {
        let records =
            mthca_alloc_ucontext_resp::from_prefix(&user.device.context_reply).uarc_size / 8;
        for index in [records, records + 2, i32::MAX as u32, u32::MAX] {
            user.refuses(ALL, &format!("doorbell index {index}"), |queue| {
                queue.offer.doorbell_index = index
            })?;
        }
        user.refuses(ALL, "a second page for the same doorbells", |queue| {
            queue.offer.doorbell += page_size() as u64
        })?;
        user.refuses(ALL, "an unaligned doorbell page", |queue| {
            (queue.offer.doorbell_index, queue.offer.doorbell) =
                (records - 2, queue.offer.doorbell + 8);
        })?;
        user.refuses(ALL, "an unmapped doorbell page", |queue| {
            (queue.offer.doorbell_index, queue.offer.doorbell) = (records - 2, UNMAPPED)
        })?;
    } else {
        user.refuses(ALL, "an unmapped doorbell", |queue| {
            queue.offer.doorbell = UNMAPPED
        })?;
        user.refuses(ALL, "a doorbell across the end of its page", |queue| {
            queue.offer.doorbell += page_size() as u64 - 2
        })?;
        user.refuses(ALL, "an unmapped buffer", |queue| {
            queue.offer.buffer = UNMAPPED
        })?;
        user.refuses(ALL, "a buffer that wraps", |queue| {
            queue.offer.buffer = u64::MAX - 63
        })?;
    }
    user.still_works()
}

pub fn sizes(options: &Options) -> Result<()> {
    let user = User {
        refusal: Some(io::ErrorKind::InvalidInput),
        ..User::open(options)?
    };
    for size in [1 << 24, i32::MAX as u32, 1 << 31, u32::MAX] {
        user.refuses(ALL, &format!("{size} entries"), |queue| {
            queue.entries = size
        })?;
        user.refuses(
            &[Kind::Qp, Kind::Srq],
            &format!("{size} scatter entries"),
            |queue| queue.scatter = size,
        )?;
        user.refuses(&[Kind::Cq], &format!("vector {size}"), |queue| {
            queue.vector = size
        })?;
        if user.device.dialect != Dialect::Mlx4 {
            user.refuses(&[Kind::Qp], &format!("{size} inline bytes"), |queue| {
                queue.inline = size
            })?;
        }
    }
    user.refuses(&[Kind::Cq], "no entries", |queue| queue.entries = 0)?;
    if !user.device.dialect.is_infinihost() {
        for log in [24, 31, 32, 64, 255] {
            user.refuses(&[Kind::Qp], &format!("2^{log} send blocks"), |queue| {
                queue.offer.log_blocks = log
            })?;
            user.refuses(&[Kind::Qp], &format!("a stride of 2^{log}"), |queue| {
                queue.offer.log_stride = log
            })?;
        }
        user.refuses(&[Kind::Qp], "a stride of 1", |queue| {
            queue.offer.log_stride = 0
        })?;
    }
    user.still_works()
}

fn is_unsupported<T>(what: &str, result: io::Result<T>) -> Result<()> {
    let errno = result.err().and_then(|error| error.raw_os_error());
    let wanted = rustix::io::Errno::OPNOTSUPP.raw_os_error();
    ensure!(errno == Some(wanted), "{what} gave errno {errno:?}");
    Ok(())
}

/// What the driver would not use, it refuses.
pub fn unused_input(options: &Options) -> Result<()> {
    let user = User::open(options)?;
    let unknown = 0x100u64;
    let pd = ib_uverbs_alloc_pd::default();
    let with = |data: u64| {
        let command = IB_USER_VERBS_CMD_ALLOC_PD;
        user.device
            .command::<ib_uverbs_alloc_pd_resp>(command, &pd, data.bytes(), 8)
    };
    with(0).context("a domain with zeros for driver data")?;
    is_unsupported("a domain with driver data", with(unknown))?;
    let mr = ib_uverbs_reg_mr {
        start: user.memory.address(),
        length: page_size() as u64,
        pd_handle: user.pd,
        ..Default::default()
    };
    let command = IB_USER_VERBS_CMD_REG_MR;
    let registered = user
        .device
        .command::<ib_uverbs_reg_mr_resp>(command, &mr, unknown.bytes(), 0);
    is_unsupported("a region with unknown driver data", registered)?;
    if user.device.dialect.is_infinihost() {
        return Ok(());
    }

    // The attributes that name a queue's buffer are newer than the guests' headers. The first is an
    // address, and the others are a `struct ib_uverbs_buffer_desc`.
    let address = user.honest().offer.buffer;
    let descriptor = [0, 0, address, page_size() as u64]
        .map(u64::to_ne_bytes)
        .concat();
    let buffers = [
        (Kind::Cq, 8, address.bytes()),
        (Kind::Cq, 12, &descriptor),
        (Kind::Qp, 15, &descriptor),
        (Kind::Qp, 16, &descriptor),
        (Kind::Qp, 17, &descriptor),
        (Kind::Srq, 14, &descriptor),
    ];
    for (kind, id, value) in buffers {
        user.create_by_ioctl(kind, None)
            .with_context(|| format!("an honest {kind:?}"))?;
        let created = user.create_by_ioctl(kind, Some(Attribute::input(id, value)));
        is_unsupported(&format!("a {kind:?} with attribute {id}"), created)?;
    }
    Ok(())
}

/// An XRC target never sends, so the sizes that a user asks for must cost the kernel nothing.
pub fn xrc_targets(options: &Options) -> Result<()> {
    const COUNT: u64 = 16;
    let device = Uverbs::open(&device_node(&options.device)?)?;
    let domain = ib_uverbs_open_xrcd {
        fd: u32::MAX,
        oflags: rustix::fs::OFlags::CREATE.bits(),
        ..Default::default()
    };
    let (pd_handle, _) = device.command(IB_USER_VERBS_CMD_OPEN_XRCD, &domain, &[], 0)?;
    let request = ib_uverbs_create_qp {
        pd_handle,
        max_send_wr: 16351,
        max_send_sge: 32,
        qp_type: IB_UVERBS_QPT_XRC_TGT as u8,
        ..Default::default()
    };
    let available = || crate::proc_number("/proc/meminfo", "MemAvailable:");
    let before = available()?;
    for _ in 0..COUNT {
        let (reply, _): (ib_uverbs_create_qp_resp, _) =
            device.command(IB_USER_VERBS_CMD_CREATE_QP, &request, &[], 0)?;
        crate::same!((reply.max_send_wr, reply.max_send_sge), (0, 0));
    }
    let each = before.saturating_sub(available()?) / COUNT;
    // The request is for 16 MiB, and the kernel's count lags by a few.
    ensure!(each < 1024, "each target took {each} KiB");
    Ok(())
}

/// A child that inherits a context has its own page of doorbell records at its parent's address.
pub fn forked(options: &Options) -> Result<()> {
    extern "C" {
        fn fork() -> i32;
        fn wait(status: *mut i32) -> i32;
    }
    let user = User::open(options)?;
    // SAFETY: The program has one thread.
    if unsafe { fork() } == 0 {
        // Only the process that has opened a device may write commands to it.
        user.create_by_ioctl(Kind::Cq, None)?;
        // One page has the CQEs, and one the record.
        crate::same!(
            crate::proc_number("/proc/self/status", "VmPin:")?,
            2 * page_size() as u64 / 1024
        );
        return Ok(());
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    unsafe { wait(&mut status) };
    ensure!(status == 0, "the child failed");
    Ok(())
}
