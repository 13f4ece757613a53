// SPDX-License-Identifier: GPL-2.0

//! Building mlx5's send WQEs from the kernel's work requests. The card builds all headers, also those
//! of QP0 and QP1.

use super::{
    mr::{rights, Mr},
    Mlx5Device,
};
use crate::{
    hw::mlx5::{Capabilities, Mlx5, Sq, Summary, Writer},
    ib::{
        ah::Ah,
        datapath::{put_gather_list, put_operation, Action, Device, WorkQueues},
        flush::Flusher,
        qp_state::QpSetup,
    },
    prelude::*,
    queue::{Doorbells, SendSlot, CONTROL_SIZE, WQE_UNIT},
};
use prm::{
    mlx5::{
        self as hw, AddressVector, ControlSegment, EthernetSegment, Fence, MkeyContext, MkeyMask,
        UmrControl,
    },
    wqe::{DataSegment, RemoteSegment, SendOpcode},
};
use rdma::{
    mr::Access,
    qp::CreateFlags,
    qp_attr::QpType,
    wr::{Operation, Registration, SendFlags, SendList, SendWr},
};

/// The room for the headers of an LSO send, beyond the two bytes in its Ethernet segment.
const LSO_HEADER_ROOM: usize = 128;
/// A list of pages that is no longer lies in its UMR.
const MAX_INLINE_LIST: usize = hw::TRANSLATION_ALIGN;
/// The longest UMR.
const UMR_SIZE: usize =
    CONTROL_SIZE as usize + UmrControl::SIZE + MkeyContext::SIZE + MAX_INLINE_LIST;
/// The bytes of the headers that lie in an Ethernet segment.
const HEADER_START: usize = EthernetSegment::SIZE - hw::INLINE_HEADERS;

type Request<'a> = SendWr<'a, Mr, Ah>;

/// The bytes that a send WQE of a kernel QP can have: a whole number of blocks.
pub(super) fn wqe_size(setup: &QpSetup, max_sge: u32) -> u32 {
    let (segments, least) = match setup.kind {
        QpType::Rc | QpType::Uc => (RemoteSegment::SIZE, UMR_SIZE),
        _ if setup.flags.has(CreateFlags::LSO) => (
            AddressVector::SIZE + hw::IPOIB_PADDING + EthernetSegment::SIZE + LSO_HEADER_ROOM,
            0,
        ),
        _ => (AddressVector::SIZE, 0),
    };
    let size = CONTROL_SIZE + segments as u32 + max_sge * WQE_UNIT;
    size.max(least as u32)
        .next_multiple_of(hw::SEND_BLOCK_SIZE as u32)
}

/// Writes what an IPoIB QP has after the address vector.
#[inline(always)]
fn put_offloads(out: &mut Writer<'_>, request: &Request<'_>) -> Result {
    let checksums = request.flags.has(SendFlags::CHECKSUM);
    let segment = EthernetSegment {
        l3_checksum: checksums,
        l4_checksum: checksums,
        ..Default::default()
    };
    out.bytes(&[0; hw::IPOIB_PADDING])?;
    let Operation::Lso { header, mss } = request.operation else {
        return out.put(&segment);
    };
    let (start, rest) = header.split_first_chunk::<HEADER_START>().ok_or(EINVAL)?;
    out.put(&EthernetSegment {
        mss,
        inline_size: header.len().try_into()?,
        inline_start: u16::from_be_bytes(*start),
        ..segment
    })?;
    out.end_segment(rest)
}

#[inline(always)]
fn put_registration(
    out: &mut Writer<'_>,
    caps: &Capabilities,
    region: &Registration<'_, Mr>,
) -> Result {
    let (pages, atomic) = (
        region.mr.fast_pages()?,
        region.access.has(Access::REMOTE_ATOMIC),
    );
    if atomic && caps.general.atomic && caps.general.fixed_atomic_access {
        return Err(EINVAL);
    }
    let size = pages.size().max(1).next_multiple_of(hw::TRANSLATION_ALIGN);
    let (octwords, inline) = (u16::try_from(size / hw::OCTWORD)?, size <= MAX_INLINE_LIST);
    let mask = MkeyMask {
        free: true,
        small_fence: true,
        atomic,
        remote_write: true,
        remote_read: true,
        local_write: true,
        local_read: true,
        variant: true,
        remote_invalidate: true,
        start: true,
        page_size: true,
        length: true,
        ..Default::default()
    };
    out.put(&UmrControl {
        inline,
        fail_unless_free: true,
        octwords,
        mask,
        ..Default::default()
    })?;
    out.put(&MkeyContext {
        umr_enabled: true,
        access_mode: hw::AccessMode::MTT,
        qpn: hw::ANY_QP,
        variant: region.key as u8,
        remote_invalidate: true,
        start: region.iova,
        length: region.length,
        translation_octwords: octwords.into(),
        log_page_size: region.page_size.checked_ilog2().ok_or(EINVAL)? as u8,
        ..rights(region.access)
    })?;

    if inline {
        let mut list = [0; MAX_INLINE_LIST];
        pages
            .memory
            .read(0, list.get_mut(..pages.size()).ok_or(EINVAL)?)?;
        return out.bytes(&list);
    }
    out.put(&DataSegment {
        inline: false,
        byte_count: size.try_into()?,
        lkey: region.local_dma_lkey,
        address: pages.memory.dma_address(0)?,
    })
}

#[inline(always)]
fn put_invalidation(out: &mut Writer<'_>) -> Result {
    let mask = MkeyMask {
        free: true,
        ..Default::default()
    };
    out.put(&UmrControl {
        inline: true,
        mask,
        ..Default::default()
    })?;
    out.put(&MkeyContext {
        free: true,
        ..Default::default()
    })
}

/// What a WQE must wait for. The one after a registration may use its key.
#[inline(always)]
fn fence(caps: &Capabilities, sq: &Sq, request: &Request<'_>) -> Fence {
    if let Operation::Register(_) = request.operation {
        return match caps.general.umr_fence {
            1 => Fence::SMALL,
            2 => Fence::NONE,
            _ => Fence::STRONG,
        };
    }
    match (request.flags.has(SendFlags::FENCE), sq.has_registered()) {
        (true, true) => Fence::SMALL_AND_FENCE,
        (true, false) => Fence::FENCE,
        (false, true) => Fence::SMALL,
        (false, false) => Fence::NONE,
    }
}

/// Writes all of the next WQE but its first eight bytes.
#[inline(always)]
fn write_wqe(
    caps: &Capabilities,
    (sq, slot): (&Sq, SendSlot<'_>),
    setup: &QpSetup,
    request: &Request<'_>,
    summary: &mut Summary,
) -> Result {
    let (mut out, has_offloads) = (sq.writer(slot), setup.flags.has(CreateFlags::LSO));
    if let Some(to) = &request.destination {
        let rest = AddressVector {
            qkey: to.qkey,
            qpn: to.qpn,
            ..Default::default()
        };
        out.bytes(&to.ah.address.with(&rest))?;
        if has_offloads {
            put_offloads(&mut out, request)?;
        }
    }
    let mut action = Action::default();
    let (opcode, immediate) = match &request.operation {
        Operation::Lso { .. } if has_offloads => (SendOpcode::LSO, 0),
        Operation::SendInvalidate(key) => (SendOpcode::SEND_INVALIDATE, *key),
        Operation::Register(region) => {
            put_registration(&mut out, caps, region)?;
            (hw::UMR, region.key)
        }
        Operation::Invalidate(key) => {
            put_invalidation(&mut out)?;
            (hw::UMR, *key)
        }
        Operation::CompareSwap(..) | Operation::FetchAdd(..) => return Err(EOPNOTSUPP),
        operation => {
            put_operation(&mut out, operation, &mut action)?;
            (action.opcode, action.immediate)
        }
    };
    if opcode != hw::UMR {
        put_gather_list(&mut out, request.sges, false)?;
    }

    let is_signaled = setup.signal_all || request.flags.has(SendFlags::SIGNALED);
    let control = ControlSegment {
        fence: fence(caps, sq, request),
        completion: if is_signaled {
            hw::CQE_ALWAYS
        } else {
            hw::CQE_ON_ERROR
        },
        solicited: request.flags.has(SendFlags::SOLICITED),
        immediate,
        ..Default::default()
    };
    summary.opcode = opcode;
    summary.invalidates = matches!(request.operation, Operation::Invalidate(_));
    summary.finish(out, &control)
}

impl Device for Mlx5Device {
    #[inline(always)]
    fn doorbells(&self) -> &Doorbells {
        &self.hw.doorbells
    }

    #[inline(always)]
    fn flusher(&self) -> &Flusher {
        &self.events.flusher
    }
}

/// Fails if QP0 or QP1, which `kind` names, must refuse a send to `ah`.
#[inline(never)]
fn admit_mad(device: &Mlx5Device, kind: QpType, ah: &Ah) -> Result {
    if kind == QpType::Smi && !device.node.has_smi {
        return Err(EPERM);
    }
    ah.admit_mad(device.hw.state(), kind)
}

#[inline(always)]
pub(super) fn post(
    device: &Mlx5Device,
    queues: &WorkQueues<Mlx5>,
    requests: &mut SendList<'_, Mlx5Device>,
) -> Result {
    queues.post_send(
        device,
        requests,
        #[inline(always)]
        move |(), (_, slot), (request, _), summary| {
            let setup = &queues.setup;
            if let Some(to) = request
                .destination
                .as_ref()
                .filter(|_| setup.kind.is_special())
            {
                admit_mad(device, setup.kind, to.ah)?;
            }
            write_wqe(&device.hw.caps, (&queues.sq, slot), setup, request, summary)
        },
    )
}
