// SPDX-License-Identifier: GPL-2.0

//! Owns the form that a completion takes in an mlx5 CQE.

use super::Completion;
use crate::{
    packet::{Extra, Operation},
    profile::Profile,
};
use prm::{
    mlx5::{Cqe, CqeOpcode, CqeTail, ErrorCqe, NO_USER_INDEX},
    wqe::SendOpcode,
    Layout,
};

type Bytes = [u8; Cqe::SIZE];

impl Completion {
    pub(super) fn mlx5(&self, profile: &Profile, timestamp: u64) -> Bytes {
        let opcode = match (self.error, Operation::from_opcode(self.opcode)) {
            (Some(_), _) if self.is_send => CqeOpcode::REQUESTER_ERROR,
            (Some(_), _) => CqeOpcode::RESPONDER_ERROR,
            _ if self.is_send => CqeOpcode::REQUESTER,
            (_, Some(Operation::Write(..))) => CqeOpcode::RDMA_WRITE_IMM,
            (_, Some(Operation::Send(_, Extra::Immediate))) => CqeOpcode::SEND_IMM,
            (_, Some(Operation::Send(_, Extra::Invalidate))) => CqeOpcode::SEND_INVALIDATE,
            _ => CqeOpcode::SEND,
        };
        let tail = CqeTail {
            send_opcode: SendOpcode(if self.is_send { self.opcode } else { 0 }),
            qpn: self.qpn,
            wqe_counter: self.wqe as u16,
            opcode,
            solicited: self.solicited,
            ..Default::default()
        };
        let user_index = match (profile.mlx5.hca_cap.cqe_version, self.user_index) {
            (0, _) | (_, NO_USER_INDEX) => self.srqn.unwrap_or(0),
            (_, index) => index,
        };
        if let Some(syndrome) = self.error {
            let cqe = ErrorCqe {
                user_index,
                vendor_syndrome: 0,
                syndrome,
                tail,
            };
            return cqe.encode();
        }
        let cqe = Cqe {
            path_bits: self.path_bits,
            slid: self.remote_lid,
            grh: self.grh.into(),
            sl: self.sl,
            source_qpn: self.remote_qpn,
            l3_ok: self.checksum_ok,
            l4_ok: self.checksum_ok,
            user_index,
            immediate: self.immediate.unwrap_or(self.pkey.into()),
            byte_count: self.byte_count,
            timestamp,
            tail,
            ..Default::default()
        };
        cqe.encode()
    }
}

/// The CQE that ends a ring which has been resized.
pub(super) fn resize_cqe(owner: bool) -> Bytes {
    let mut cqe = Cqe::default();
    (cqe.tail.opcode, cqe.tail.owner) = (CqeOpcode::RESIZE, owner);
    cqe.encode()
}

pub(super) fn set_owner(entry: &mut [u8], owner: bool) {
    let mut cqe = Cqe::decode(entry);
    cqe.tail.owner = owner;
    cqe.encode_into(entry);
}
