// SPDX-License-Identifier: GPL-2.0

//! Reads a message from a gather list, and writes one to a scatter list.

use super::send_queue::Piece;
use crate::{
    card::function::{
        protection::{Access, Owner},
        tables::Tables,
    },
    memory::Denied,
};
use prm::wqe::{DataSegment, Syndrome};
use std::ops::Range;

/// Calls `visit` on each of `pieces` that overlaps the `len` bytes at `offset`, with the offset in
/// that piece and the overlap's place in the range.
fn overlaps<P>(
    pieces: &[P],
    size: impl Fn(&P) -> u64,
    mut offset: u64,
    len: usize,
    mut visit: impl FnMut(&P, u64, Range<usize>) -> Result<(), Denied>,
) -> Result<(), Syndrome> {
    if offset + len as u64 > pieces.iter().map(&size).sum() {
        return Err(Syndrome::LOCAL_LENGTH);
    }
    let mut done = 0;
    for piece in pieces {
        let count = size(piece).saturating_sub(offset).min((len - done) as u64) as usize;
        if count > 0 {
            visit(piece, offset, done..done + count)
                .map_err(|Denied| Syndrome::LOCAL_PROTECTION)?;
            done += count;
        }
        offset = offset.saturating_sub(size(piece));
    }
    Ok(())
}

/// Reads `len` bytes at `offset` in a message.
pub(super) fn gather(
    tables: &Tables,
    owner: Owner,
    pieces: &[Piece],
    offset: u64,
    len: usize,
) -> Result<Vec<u8>, Syndrome> {
    let mut data = vec![0; len];
    overlaps(
        pieces,
        Piece::len,
        offset,
        len,
        |piece, at, part| match piece {
            Piece::Inline(bytes) => {
                data[part.clone()].copy_from_slice(&bytes[at as usize..][..part.len()]);
                Ok(())
            }
            Piece::Entry(entry) => {
                let span = tables.resolve(
                    owner,
                    entry.lkey,
                    Access::LocalRead,
                    entry.address,
                    entry.byte_count.into(),
                )?;
                tables.read(span, at, &mut data[part])
            }
        },
    )?;
    Ok(data)
}

/// Writes `data` at `offset` in a message.
pub(super) fn scatter(
    tables: &Tables,
    owner: Owner,
    entries: &[DataSegment],
    offset: u64,
    data: &[u8],
) -> Result<(), Syndrome> {
    overlaps(
        entries,
        |entry| entry.byte_count.into(),
        offset,
        data.len(),
        |entry, at, part| {
            let span = tables.resolve(
                owner,
                entry.lkey,
                Access::LocalWrite,
                entry.address.wrapping_add(at),
                part.len() as u64,
            )?;
            tables.write(span, 0, &data[part])
        },
    )
}
