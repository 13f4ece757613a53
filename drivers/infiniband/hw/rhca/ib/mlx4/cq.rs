// SPDX-License-Identifier: GPL-2.0

//! A process's CQs and SRQs on a ConnectX, and what its CQEs say.

use super::{
    context::{pin_queue, pin_ring},
    roce::split_tag,
};
use crate::{
    hw::mlx4::{ring, Mlx4, QueueMemory},
    ib::{
        completion::{failed, sent, PolledCqe, RECEIVED},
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

    #[inline]
    fn parse_cqe(entry: &Entry) -> PolledCqe {
        let cqe = Cqe::decode(entry);
        let completion = match cqe.opcode {
            CQE_ERROR => {
                let error = CqeError::decode(entry);
                failed(error.syndrome, error.vendor_error, cqe.is_send)
            }
            opcode if cqe.is_send => sent(SendOpcode(opcode), cqe.byte_count),
            _ => received(&cqe),
        };
        PolledCqe {
            qpn: cqe.qpn,
            is_send: cqe.is_send,
            wqe: cqe.wqe_index.into(),
            completion,
        }
    }

    fn add_ethernet_source(entry: &Entry, completion: &mut Completion) {
        let CqeEthernet { tag, smac } = Layout::decode(entry);
        let (priority, vlan) = split_tag(tag);
        completion.flags = completion.flags | CompletionFlags::SOURCE_MAC | CompletionFlags::VLAN;
        (completion.source_lid, completion.source_mac, completion.sl) = (0, smac, priority);
        completion.vlan = Cqe::decode(entry).tagged.then_some(vlan);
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
    use rdma::cq::Status;

    fn parse(words: [u32; 8]) -> PolledCqe {
        Mlx4::parse_cqe(&core::array::from_fn(|byte| {
            words[byte / 4].to_be_bytes()[byte % 4]
        }))
    }

    #[test]
    fn a_datagram_names_its_sender() {
        let cqe = parse([
            0x48,
            0xdead_beef,
            0x8200_0077,
            0x3000_0009,
            0,
            296,
            0x0005_0000,
            0x02,
        ]);
        let done = cqe.completion;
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
        let cqe = parse([0x48, 0, 0, 0, 0, 0, 0x0007_8115, 0x5e]);
        assert!(cqe.is_send && cqe.completion.status == Status::RetriesExceeded);
        assert_eq!((cqe.wqe, cqe.completion.vendor_error), (7, 0x81));
        assert!(parse([0x48, 0, 0, 0, 0, 0, 0, 0x5d]).completion.status == Status::General);
    }
}
