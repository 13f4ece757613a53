// SPDX-License-Identifier: GPL-2.0

//! Turning the parts of a CQE that the families share into a work completion.

use crate::prelude::*;
use prm::wqe::{SendOpcode, Syndrome};
use rdma::cq::{Completion, CompletionFlags, Opcode, Status};

/// The bytes that an atomic operation returns.
const ATOMIC_SIZE: u32 = 8;

/// Log2 of the size of a ring for `entries` CQEs, of at most `max_cqes`. One slot always stays empty.
pub(super) fn log_cq_size(max_cqes: u32, entries: u32) -> Result<u8> {
    match (1..=max_cqes).contains(&entries) {
        true => Ok((entries + 1).next_power_of_two().trailing_zeros() as u8),
        false => Err(EINVAL),
    }
}

/// Which request a CQE is for, in any family.
pub(crate) struct PolledCqe {
    pub(super) qpn: u32,
    pub(super) is_send: bool,
    /// How it names its WQE. The work queue knows what that means.
    pub(super) wqe: u32,
    /// The syndrome and the vendor's code, if the request has failed.
    pub(super) error: Option<(Syndrome, u8)>,
}

/// A successful receive that says nothing more.
pub(super) const RECEIVED: Completion = Completion {
    status: Status::Success,
    vendor_error: 0,
    opcode: Opcode::Recv,
    flags: CompletionFlags::NONE,
    length: 0,
    extra: 0,
    source_qpn: 0,
    source_lid: 0,
    sl: 0,
    path_bits: 0,
    pkey_index: 0,
};

#[inline]
pub(super) fn failed(syndrome: Syndrome, vendor_error: u8, is_send: bool) -> Completion {
    let status = match syndrome {
        Syndrome::LOCAL_LENGTH => Status::LocalLength,
        Syndrome::LOCAL_QP_OPERATION => Status::LocalQpOperation,
        Syndrome::LOCAL_PROTECTION => Status::LocalProtection,
        Syndrome::FLUSHED => Status::Flushed,
        Syndrome::WINDOW_BIND => Status::WindowBind,
        Syndrome::BAD_RESPONSE => Status::BadResponse,
        Syndrome::LOCAL_ACCESS => Status::LocalAccess,
        Syndrome::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
        Syndrome::REMOTE_ACCESS => Status::RemoteAccess,
        Syndrome::REMOTE_OPERATION => Status::RemoteOperation,
        Syndrome::RETRY_EXCEEDED => Status::RetriesExceeded,
        Syndrome::RNR_RETRY_EXCEEDED => Status::RnrRetriesExceeded,
        Syndrome::REMOTE_ABORTED => Status::RemoteAbort,
        _ => Status::General,
    };
    Completion {
        status,
        vendor_error,
        opcode: if is_send { Opcode::Send } else { Opcode::Recv },
        ..RECEIVED
    }
}

#[inline(always)]
pub(super) fn sent(operation: SendOpcode, byte_count: u32) -> Completion {
    let (opcode, length) = match operation {
        SendOpcode::SEND | SendOpcode::SEND_IMM | SendOpcode::SEND_INVALIDATE => (Opcode::Send, 0),
        SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMM => (Opcode::Write, 0),
        SendOpcode::RDMA_READ => (Opcode::Read, byte_count),
        SendOpcode::COMPARE_SWAP => (Opcode::CompareSwap, ATOMIC_SIZE),
        SendOpcode::FETCH_ADD => (Opcode::FetchAdd, ATOMIC_SIZE),
        SendOpcode::MASKED_COMPARE_SWAP => (Opcode::MaskedCompareSwap, ATOMIC_SIZE),
        SendOpcode::MASKED_FETCH_ADD => (Opcode::MaskedFetchAdd, ATOMIC_SIZE),
        SendOpcode::LSO => (Opcode::Lso, 0),
        SendOpcode::FAST_REGISTER => (Opcode::Register, 0),
        SendOpcode::LOCAL_INVALIDATE => (Opcode::LocalInvalidate, 0),
        _ => {
            return Completion {
                status: Status::General,
                opcode: Opcode::Send,
                ..RECEIVED
            }
        }
    };
    let immediate = matches!(operation, SendOpcode::SEND_IMM | SendOpcode::RDMA_WRITE_IMM);
    Completion {
        opcode,
        length,
        flags: CompletionFlags::IMMEDIATE.when(immediate),
        ..RECEIVED
    }
}
