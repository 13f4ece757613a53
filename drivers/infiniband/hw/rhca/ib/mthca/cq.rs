// SPDX-License-Identifier: GPL-2.0

//! A process's CQs and SRQs on an InfiniHost, and what its CQEs say.

use super::{user_queue, VerbsMode};
use crate::{
    hw::mthca::{CqRecords, Mthca, LINK_SHIFT},
    ib::{
        completion::{sent, PolledCqe, RECEIVED},
        verbs::{CqVerbs, SrqVerbs, User, UserQueue},
    },
    icm::IcmFamily,
    prelude::*,
    queue::Entry,
};
use prm::{
    infinihost::{Cqe, ErrorCqe, CQE_RECEIVE_ERROR, CQE_SEND_ERROR},
    wqe::SendOpcode,
};
use rdma::cq::{Completion, CompletionFlags, Opcode};
use rhca_uapi::mthca as abi;

/// A receive's CQE has the BTH opcode of the message's last packet. These bits leave out its transport.
const OPERATION_MASK: u8 = 0x1f;
const SEND_LAST_WITH_IMMEDIATE: u8 = 0x03;
const SEND_ONLY_WITH_IMMEDIATE: u8 = 0x05;
const WRITE_LAST_WITH_IMMEDIATE: u8 = 0x09;
const WRITE_ONLY_WITH_IMMEDIATE: u8 = 0x0b;
/// Both bytes of the sum over a packet whose TCP or UDP checksum is right.
const GOOD_CHECKSUM: (u8, u8) = (0xff, 0xff);

/// What a successful receive says.
#[inline(always)]
fn received(cqe: &Cqe) -> Completion {
    let operation = cqe.opcode & OPERATION_MASK;
    let is_among =
        |first: u8, second: u8| (((1u32 << first) | (1 << second)) >> operation) & 1 != 0;
    let is_write = is_among(WRITE_LAST_WITH_IMMEDIATE, WRITE_ONLY_WITH_IMMEDIATE);
    let has_immediate = is_write | is_among(SEND_LAST_WITH_IMMEDIATE, SEND_ONLY_WITH_IMMEDIATE);
    let opcode = if is_write {
        Opcode::RecvWrite
    } else {
        Opcode::Recv
    };
    let checksum_ok = cqe.ip_ok && (cqe.checksum_high, cqe.checksum_low) == GOOD_CHECKSUM;
    Completion {
        opcode,
        flags: CompletionFlags::IMMEDIATE.when(has_immediate)
            | CompletionFlags::GRH.when(cqe.grh)
            | CompletionFlags::CHECKSUM_OK.when(checksum_ok),
        length: cqe.byte_count,
        extra: cqe.immediate,
        source_qpn: cqe.remote_qpn,
        source_lid: cqe.remote_lid,
        sl: cqe.sl,
        path_bits: cqe.path_bits,
        pkey_index: (cqe.immediate >> u16::BITS) as u16,
        ..RECEIVED
    }
}

impl<M: VerbsMode> CqVerbs for Mthca<M> {
    const HAS_CQ_MODERATION: bool = false;

    fn user_cq(
        &self,
        user: &User<'_, Self>,
        _size: u64,
    ) -> Result<(Self::CqMemory, UserQueue<Self>)> {
        let offer: abi::CreateCq = user.data.read()?;
        user_queue(user, offer.lkey, offer.pdn, || {
            Ok(CqRecords {
                consumer: M::user_record(self.hca(), user, offer.set_db_page, offer.set_db_index)?,
                arm: M::user_record(self.hca(), user, offer.arm_db_page, offer.arm_db_index)?,
            })
        })
    }

    fn resized_cq(
        &self,
        user: &User<'_, Self>,
        old: &Self::CqMemory,
        _size: u64,
    ) -> Result<(Self::CqMemory, Self::UserRing)> {
        let offer: abi::ResizeCq = user.data.read()?;
        let (memory, queue) = user_queue(user, offer.lkey, old.pd, || Ok(old.records))?;
        Ok((memory, queue.ring))
    }

    #[inline(always)]
    fn parse_cqe(entry: &Entry) -> PolledCqe {
        let (cqe, error) = (Cqe::decode(entry), ErrorCqe::decode(entry));
        let has_failed = matches!(cqe.opcode, CQE_SEND_ERROR | CQE_RECEIVE_ERROR);
        PolledCqe {
            qpn: cqe.qpn,
            is_send: if has_failed {
                cqe.opcode == CQE_SEND_ERROR
            } else {
                cqe.is_send
            },
            wqe: cqe.wqe,
            error: has_failed.then_some((error.syndrome, error.vendor_error)),
        }
    }

    #[inline(always)]
    fn sent(entry: &Entry) -> Completion {
        let cqe = Cqe::decode(entry);
        sent(SendOpcode(cqe.opcode), cqe.byte_count)
    }

    #[inline(always)]
    fn received(entry: &Entry) -> Completion {
        received(&Cqe::decode(entry))
    }

    fn flush_next_wqe(cqe: &mut Entry, queue: &Buffer, offset: usize) -> Result<bool> {
        M::flush_next_wqe(cqe, queue, offset)
    }
}

impl<M: VerbsMode> SrqVerbs for Mthca<M> {
    const MIN_SRQ_WQE_SIZE: u32 = 1 << LINK_SHIFT;
    const ROUNDS_USER_QUEUES: bool = M::ROUNDS_USER_QUEUES;

    fn user_srq(
        &self,
        user: &User<'_, Self>,
        pd: u32,
        _size: u64,
    ) -> Result<(Self::SrqMemory, UserQueue<Self>)> {
        let offer: abi::CreateSrq = user.data.read()?;
        user_queue(user, offer.lkey, pd, || {
            M::user_record(self.hca(), user, offer.db_page, offer.db_index)
        })
    }
}
