// SPDX-License-Identifier: GPL-2.0

//! A process's CQs and SRQs on a ConnectX, and what its CQEs say.

use super::{
    context::{pin_queue, pin_ring},
    roce::split_tag,
};
use crate::{
    hw::mlx4::{ring, Mlx4, QueueMemory},
    ib::{
        completion::{sent, PolledCqe, RECEIVED},
        pinned::UserPages,
        verbs::{CqVerbs, SrqVerbs, User, UserQueue},
    },
    icm::Number,
    prelude::*,
    queue::Entry,
};
use prm::{
    connectx::{CqRecord, Cqe, CqeError, CqeEthernet, ReceiveOpcode, ReceiveRecord, CQE_ERROR},
    wqe::SendOpcode,
};
use rdma::{
    cq::{Completion, CompletionFlags, Opcode},
    mr::Access,
};
use rhca_uapi::mlx4 as abi;

/// The sum over a packet whose TCP or UDP checksum is right.
const GOOD_CHECKSUM: u16 = 0xffff;
/// The P_Key index in a CQE that has no immediate data.
const PKEY_INDEX_MASK: u32 = 0x7f;

/// What a successful receive says.
#[inline(always)]
fn received(cqe: &Cqe) -> Completion {
    let (opcode, extra) = match ReceiveOpcode(cqe.opcode) {
        ReceiveOpcode::RDMA_WRITE_IMM => (Opcode::RecvWrite, CompletionFlags::IMMEDIATE),
        ReceiveOpcode::SEND_IMM => (Opcode::Recv, CompletionFlags::IMMEDIATE),
        ReceiveOpcode::SEND_INVALIDATE => (Opcode::Recv, CompletionFlags::INVALIDATE),
        _ => (Opcode::Recv, CompletionFlags::NONE),
    };
    let checksum_ok =
        cqe.l4_checksum_ok || (cqe.ip_ok && (cqe.tcp || cqe.udp) && cqe.checksum == GOOD_CHECKSUM);
    Completion {
        opcode,
        flags: extra
            | CompletionFlags::GRH.when(cqe.grh)
            | CompletionFlags::CHECKSUM_OK.when(checksum_ok),
        length: cqe.byte_count,
        extra: cqe.immediate,
        source_qpn: cqe.remote_qpn,
        source_lid: cqe.remote_lid,
        sl: cqe.sl,
        path_bits: cqe.path_bits,
        pkey_index: (cqe.immediate & PKEY_INDEX_MASK) as u16,
        ..RECEIVED
    }
}

impl CqVerbs for Mlx4 {
    const HAS_CQ_MODERATION: bool = true;
    const HAS_ROCE: bool = true;

    fn user_cq(&self, user: &User<'_, Self>, size: u64) -> Result<(QueueMemory, UserQueue<Self>)> {
        let request: abi::CreateCq = user.data.read()?;
        let record = Some((request.db_addr, CqRecord::SIZE));
        let ring = (request.buf_addr, size);
        pin_queue(self, user, ring, Access::LOCAL_WRITE, record)
    }

    fn resized_cq(
        &self,
        user: &User<'_, Self>,
        old: &QueueMemory,
        size: u64,
    ) -> Result<(QueueMemory, UserPages)> {
        let request: abi::ResizeCq = user.data.read()?;
        let pages = pin_ring(self, user, (request.buf_addr, size), Access::LOCAL_WRITE)?;
        let ring = ring(&pages.mtt)?;
        Ok((QueueMemory { ring, ..*old }, pages))
    }

    #[inline(always)]
    fn parse_cqe(entry: &Entry) -> PolledCqe {
        let (cqe, error) = (Cqe::decode(entry), CqeError::decode(entry));
        PolledCqe {
            qpn: cqe.qpn,
            is_send: cqe.is_send,
            wqe: cqe.wqe_index.into(),
            error: (cqe.opcode == CQE_ERROR).then_some((error.syndrome, error.vendor_error)),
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

    #[inline(always)]
    fn add_ethernet_source(entry: &Entry, mut completion: rdma::cq::Entry<'_>) {
        let CqeEthernet { tag, smac } = Layout::decode(entry);
        let (priority, vlan) = split_tag(tag);
        completion.set_ethernet_source(smac, priority, Cqe::decode(entry).tagged.then_some(vlan));
    }
}

impl SrqVerbs for Mlx4 {
    const MIN_SRQ_WQE_SIZE: u32 = 32;
    const ROUNDS_USER_QUEUES: bool = true;

    fn user_srq(
        &self,
        user: &User<'_, Self>,
        _pd: u32,
        size: u64,
    ) -> Result<(QueueMemory, UserQueue<Self>)> {
        let request: abi::CreateSrq = user.data.read()?;
        let record = Some((request.db_addr, ReceiveRecord::SIZE));
        pin_queue(self, user, (request.buf_addr, size), Access::NONE, record)
    }

    fn alloc_xrcd_number(&self) -> Result<Number> {
        self.xrcds.alloc()
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_mlx4_cqe)]
mod tests {
    use super::*;
    use prm::wqe::Syndrome;
    use rdma::cq::Status;

    fn entry(words: [u32; 8]) -> Entry {
        core::array::from_fn(|byte| words[byte / 4].to_be_bytes()[byte % 4])
    }

    #[test]
    fn a_datagram_names_its_sender() {
        let entry = entry([
            0x48,
            0xdead_beef,
            0x8200_0077,
            0x3000_0009,
            0,
            296,
            0x0005_0000,
            0x02,
        ]);
        let (cqe, done) = (Mlx4::parse_cqe(&entry), Mlx4::received(&entry));
        assert_eq!((cqe.qpn, cqe.is_send, cqe.wqe), (0x48, false, 5));
        assert!(done.flags == CompletionFlags::IMMEDIATE | CompletionFlags::GRH);
        assert_eq!((done.extra, done.length), (0xdead_beef, 296));
        assert_eq!(
            (done.source_qpn, done.source_lid, done.sl, done.path_bits),
            (0x77, 9, 3, 2)
        );
    }

    #[test]
    fn an_error_has_its_status_and_an_unknown_opcode_is_one() {
        let cqe = Mlx4::parse_cqe(&entry([0x48, 0, 0, 0, 0, 0, 0x0007_8115, 0x5e]));
        assert!(cqe.is_send && cqe.wqe == 7);
        assert!(cqe.error == Some((Syndrome::RETRY_EXCEEDED, 0x81)));
        assert!(Mlx4::sent(&entry([0x48, 0, 0, 0, 0, 0, 0, 0x5d])).status == Status::General);
    }
}
