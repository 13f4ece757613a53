// SPDX-License-Identifier: GPL-2.0

//! Owns the fetching of receive WQEs, from a QP's own queue or an SRQ, in each family's format.

use crate::{
    card::function::{protection::Buffer, tables::Tables},
    memory::Denied,
};
use prm::{
    connectx::{ReceiveRecord, SrqNextSegment},
    infinihost::{Link, NextSegment, RecordType, TAVOR_MAX_RECEIVES_PER_DOORBELL},
    regs::TavorReceiveDoorbell,
    wqe::{DataSegment, INVALID_LKEY, TAVOR_INVALID_LKEY},
    Layout,
};
use std::collections::VecDeque;

/// InfiniHost counts offsets in these, and every family sizes in [`SIZE_UNIT`]s.
pub const ADDRESS_UNIT: u32 = 64;
pub const SIZE_UNIT: usize = 16;
/// The most doorbells that a queue remembers. No queue holds more WQEs.
pub const MAX_CHAINS: usize = 1 << 16;
/// What a scatter entry's byte count of 0 stands for.
pub const LONGEST_ENTRY: u32 = 1 << 31;

/// A receive WQE.
#[derive(Clone, Debug)]
pub struct Receive {
    /// What its CQE calls it.
    pub id: u32,
    pub scatter: Vec<DataSegment>,
}

/// The WQEs of one Tavor doorbell.
#[derive(Clone, Copy)]
pub struct Chain {
    offset: u32,
    size: usize,
    count: u32,
}

/// How the card learns of WQEs.
pub enum Source {
    Doorbells {
        chains: VecDeque<Chain>,
        posted: u32,
    },
    /// A record in context memory, which must name this queue.
    Memfree {
        record: u64,
        kind: RecordType,
        number: u32,
    },
    /// A record on the bus. mlx5 has the same record and WQEs.
    Connectx { record: u64 },
}

impl Source {
    pub fn doorbells() -> Self {
        Self::Doorbells {
            chains: VecDeque::new(),
            posted: 0,
        }
    }
}

pub struct ReceiveQueue {
    source: Source,
    buffer: Buffer,
    /// Where the queue starts in its buffer.
    base: u32,
    log_size: u8,
    stride: usize,
    /// An SRQ is a linked list, and this is the index of its head.
    head: Option<u32>,
    pub consumed: u16,
    /// mlx5: a WQE in a ring starts with a segment for its signature.
    pub signed: bool,
    /// What the records call its WQEs.
    pub name: &'static str,
}

impl ReceiveQueue {
    pub fn ring(source: Source, buffer: Buffer, base: u32, log_size: u8, stride: usize) -> Self {
        Self {
            source,
            buffer,
            base,
            log_size,
            stride,
            head: None,
            consumed: 0,
            signed: false,
            name: "RQ",
        }
    }

    pub fn list(source: Source, buffer: Buffer, log_size: u8, stride: usize) -> Self {
        Self {
            head: Some(0),
            name: "SRQ",
            ..Self::ring(source, buffer, 0, log_size, stride)
        }
    }

    /// Notes a Tavor's doorbell, which describes the first WQE of a chain.
    pub fn ring_chain(&mut self, doorbell: TavorReceiveDoorbell) {
        if let Source::Doorbells { chains, posted } = &mut self.source {
            let count = if doorbell.count == 0 {
                TAVOR_MAX_RECEIVES_PER_DOORBELL
            } else {
                doorbell.count.into()
            };
            if chains.len() < MAX_CHAINS {
                chains.push_back(Chain {
                    offset: doorbell.address * ADDRESS_UNIT,
                    size: usize::from(doorbell.size) * SIZE_UNIT,
                    count,
                });
                *posted += count;
            }
        }
    }

    /// The WQEs that are waiting.
    pub fn available(&self, tables: &Tables) -> Result<u32, Denied> {
        let posted = match self.source {
            Source::Doorbells { posted, .. } => return Ok(posted),
            Source::Memfree {
                record,
                kind,
                number,
            } => {
                let record = tables.record(record)?;
                if (record.kind, record.number) != (kind, number) {
                    return Ok(0);
                }
                record.counter as u16
            }
            Source::Connectx { record } => {
                let mut bytes = [0; ReceiveRecord::SIZE];
                tables.memory.read(record, &mut bytes)?;
                tables.recorder.note("record", "RQ", &bytes);
                ReceiveRecord::decode(&bytes).counter
            }
        };
        Ok(posted.wrapping_sub(self.consumed).into())
    }

    /// Takes the next WQE, if there is one.
    pub fn take(&mut self, tables: &Tables) -> Result<Option<Receive>, Denied> {
        if self.available(tables)? == 0 {
            return Ok(None);
        }
        let index = self.head.unwrap_or(self.consumed.into()) & ((1 << self.log_size) - 1);
        let (mut offset, mut size) = (
            self.base.wrapping_add(index * self.stride as u32),
            self.stride,
        );
        if let Source::Doorbells { chains, .. } = &self.source {
            let chain = chains.front().ok_or(Denied)?;
            offset = chain.offset;
            size = if self.head.is_some() {
                size
            } else {
                chain.size
            };
        }
        let mut bytes = vec![0; size];
        tables.read_queue(&self.buffer, offset.into(), &mut bytes)?;
        tables.recorder.note("receive", self.name, &bytes);

        let link = Link::decode(&bytes);
        if matches!((&self.source, self.head), (Source::Memfree { .. }, None)) {
            // iPXE's WQEs end with an entry of zeros, which lies past the size in their links.
            let linked = usize::from(link.size) * SIZE_UNIT;
            while linked > 0 && bytes.len() > linked && bytes.ends_with(&[0; DataSegment::SIZE]) {
                bytes.truncate(bytes.len() - DataSegment::SIZE);
            }
        }
        let next = link.address * ADDRESS_UNIT;
        let (id, header, next_index) = match &mut self.source {
            Source::Doorbells { chains, posted } => {
                *posted -= 1;
                if let Some(Chain {
                    count: count @ 2.., ..
                }) = chains.pop_front()
                {
                    chains.push_front(Chain {
                        offset: next,
                        size: usize::from(link.size) * SIZE_UNIT,
                        count: count - 1,
                    });
                }
                (offset, NextSegment::SIZE, 0)
            }
            Source::Memfree { .. } => (offset, NextSegment::SIZE, next / self.stride as u32),
            Source::Connectx { .. } if self.head.is_some() => (
                index,
                SrqNextSegment::SIZE,
                SrqNextSegment::decode(&bytes).next_index.into(),
            ),
            Source::Connectx { .. } => (
                self.consumed.into(),
                usize::from(self.signed) * SIZE_UNIT,
                0,
            ),
        };
        self.head = self.head.map(|_| next_index);
        self.consumed = self.consumed.wrapping_add(1);

        let entries = bytes
            .get(header..)
            .unwrap_or_default()
            .chunks_exact(DataSegment::SIZE)
            .map(DataSegment::decode);
        let last_keys: &[u32] = match (&self.source, self.head) {
            // The doorbell or the link gives its size.
            (Source::Doorbells { .. }, None) => &[],
            (Source::Doorbells { .. }, Some(_)) => &[INVALID_LKEY, TAVOR_INVALID_LKEY],
            _ => &[INVALID_LKEY],
        };
        let scatter = entries
            .take_while(|entry| !last_keys.contains(&entry.lkey))
            .filter(|entry| !entry.inline)
            .map(|entry| match entry.byte_count {
                0 => DataSegment {
                    byte_count: LONGEST_ENTRY,
                    ..entry
                },
                _ => entry,
            })
            .collect();
        Ok(Some(Receive { id, scatter }))
    }
}
