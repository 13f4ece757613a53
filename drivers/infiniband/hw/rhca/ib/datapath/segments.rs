// SPDX-License-Identifier: GPL-2.0

//! The segments of a WQE that every family has.

use crate::{
    prelude::*,
    queue::{WqeWriter, WriteOrder},
};
use prm::{
    packet::ICRC_SIZE,
    wqe::{AtomicSegment, DataSegment, InlineSegment, RemoteSegment, SendOpcode},
};
use rdma::wr::{Operation, Remote, Sge, Sges};

/// An entry of no bytes is left out, as the cards would read it as 2 GiB.
#[inline(always)]
fn data_segment(sge: &Sge) -> Option<DataSegment> {
    (sge.length > 0).then_some(DataSegment {
        inline: false,
        byte_count: sge.length,
        lkey: sge.lkey,
        address: sge.address,
    })
}

/// A scatter or gather list.
#[inline(always)]
pub(super) fn data_segments(sges: Sges<'_>) -> impl Iterator<Item = DataSegment> + '_ {
    sges.iter().filter_map(data_segment)
}

#[inline(always)]
fn put_remote(out: &mut WqeWriter<'_, impl WriteOrder>, remote: &Remote) -> Result {
    let Remote { address, rkey } = *remote;
    out.put(&RemoteSegment { address, rkey })
}

#[inline(always)]
pub(crate) fn put_atomic(
    out: &mut WqeWriter<'_, impl WriteOrder>,
    at: &Remote,
    swap_add: u64,
    compare: u64,
) -> Result {
    put_remote(out, at)?;
    out.put(&AtomicSegment { swap_add, compare })
}

/// What a WQE's first segment says of its operation.
#[derive(Default)]
pub(crate) struct Action {
    pub(crate) opcode: SendOpcode,
    /// Immediate data, or a key.
    pub(crate) immediate: u32,
}

/// Writes the segments of an operation that every family has, and refuses any other.
#[inline(always)]
pub(crate) fn put_operation<M>(
    out: &mut WqeWriter<'_, impl WriteOrder>,
    operation: &Operation<'_, M>,
    action: &mut Action,
) -> Result {
    let (segments, opcode, immediate) = match *operation {
        Operation::Send(None) => (Ok(()), SendOpcode::SEND, 0),
        Operation::Send(Some(data)) => (Ok(()), SendOpcode::SEND_IMM, data),
        Operation::Write(to, None) => (put_remote(out, &to), SendOpcode::RDMA_WRITE, 0),
        Operation::Write(to, Some(data)) => {
            (put_remote(out, &to), SendOpcode::RDMA_WRITE_IMM, data)
        }
        Operation::Read(from) => (put_remote(out, &from), SendOpcode::RDMA_READ, 0),
        Operation::CompareSwap(at, values, None) => {
            let segments = put_atomic(out, &at, values.swap, values.compare_add);
            (segments, SendOpcode::COMPARE_SWAP, 0)
        }
        Operation::FetchAdd(at, add, None) => {
            (put_atomic(out, &at, add, 0), SendOpcode::FETCH_ADD, 0)
        }
        _ => return Err(EINVAL),
    };
    *action = Action { opcode, immediate };
    segments
}

/// Writes the gather list. A MAD's is followed by room for the ICRC, which the card fills in.
#[inline(always)]
pub(crate) fn put_gather_list(
    out: &mut WqeWriter<'_, impl WriteOrder>,
    sges: Sges<'_>,
    is_mad: bool,
) -> Result {
    for entry in data_segments(sges) {
        out.put(&entry)?;
    }
    if is_mad {
        out.put(&InlineSegment {
            inline: true,
            byte_count: ICRC_SIZE as u16,
        })?;
        out.end_segment(&[0; ICRC_SIZE])?;
    }
    Ok(())
}

/// What the families' tests of their WQEs share.
#[cfg(all(kunit, CONFIG_KUNIT = "y"))]
pub(crate) mod tests {
    use super::*;
    use crate::queue::wq::WqLayout;
    use kext::dma::Buffer;
    use rdma::wr::{SendFlags, SendWr};

    pub(crate) const LAYOUT: WqLayout = WqLayout {
        count: 32,
        shift: 7,
        offset: 0,
        max_wr: 15,
        max_sge: 4,
    };
    pub(crate) const REMOTE: Remote = Remote {
        address: 0x11_0000_2222,
        rkey: 0x33,
    };
    /// Its empty entry must be left out.
    pub(crate) static SGES: [Sge; 4] = [
        sge(0x100, 1, 0xa),
        sge(0x200, 2, 0xb),
        sge(9, 0, 9),
        sge(0x300, 3, 0xc),
    ];

    const fn sge(address: u64, length: u32, lkey: u32) -> Sge {
        Sge {
            address,
            length,
            lkey,
        }
    }

    /// A signalled and fenced send.
    pub(crate) fn request<'a, M, A>(
        operation: Operation<'a, M>,
        sges: &'a [Sge],
    ) -> SendWr<'a, M, A> {
        SendWr {
            id: 0,
            flags: SendFlags::SIGNALED | SendFlags::FENCE,
            sges: sges.into(),
            operation,
            destination: None,
        }
    }

    /// The four words at `offset`.
    pub(crate) fn words(memory: &Buffer, offset: usize) -> Result<[u32; 4]> {
        let mut bytes = [[0; 4]; 4];
        memory.read(offset, bytes.as_flattened_mut())?;
        Ok(bytes.map(u32::from_be_bytes))
    }
}
