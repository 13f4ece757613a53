// SPDX-License-Identifier: GPL-2.0

//! Doorbell records: counters in host memory that the card reads.
//!
//! Tavor has none. A mem-free card finds one by its index among the records of a UAR, whose pages
//! are mapped into context memory. ConnectX finds one by its DMA address.

use crate::{
    alloc::Ids,
    card::Card,
    cmd::{commands::UnmapIcm, Loan},
    context::UserRecord,
    icm,
};
use kernel::{
    prelude::*,
    sync::{
        barrier::{dma_mb, Write},
        new_mutex, Arc, Mutex,
    },
};
use kext::dma::Buffer;
use prm::{
    checked::Format,
    infinihost::{DoorbellRecord, RecordType},
    profile::{Plan, UARC_SIZE},
    Layout,
};

const RECORD_SIZE: u32 = 8;
pub(crate) const RECORD_PAGE_SIZE: u64 = 4096;
pub(crate) const RECORDS_PER_PAGE: u32 = RECORD_PAGE_SIZE as u32 / RECORD_SIZE;
/// The records of a mem-free UAR.
pub(crate) const RECORDS_PER_UAR: u32 = UARC_SIZE / RECORD_SIZE;
/// The most of the kernel's that are in each of the two groups.
const RECORDS_PER_GROUP: u32 = RECORDS_PER_UAR / 2 - RECORDS_PER_PAGE;

// The card finds the end of a group by a page that is not mapped.
kernel::static_assert!(
    2 * RECORDS_PER_GROUP.div_ceil(RECORDS_PER_PAGE) < RECORDS_PER_UAR / RECORDS_PER_PAGE
);

/// Shows the memory at `dma_address` as page `page` of the records that start at `uarc`.
pub(crate) fn map_page(
    card: &Arc<Card>,
    uarc: u64,
    page: u32,
    dma_address: u64,
) -> Result<Loan<UnmapIcm>> {
    let address = uarc + u64::from(page) * RECORD_PAGE_SIZE;
    icm::map_at(
        card,
        address,
        RECORD_PAGE_SIZE,
        [(dma_address, RECORD_PAGE_SIZE)].into_iter(),
    )
}

/// Where the records of mem-free UAR `uar` start in context memory.
pub(crate) fn uarc_address(plan: &Plan, uar: u32) -> u64 {
    plan.uarc.base + u64::from(uar) * u64::from(UARC_SIZE)
}

#[derive(Default)]
pub(crate) struct Record {
    /// What contexts name it by: its index or its DMA address.
    pub(crate) id: u64,
    owner: Owner,
}

enum Owner {
    User {
        _page: UserRecord,
    },
    /// `None` if the card has no such record.
    Kernel(Option<KBox<KernelRecord>>),
}

impl Default for Owner {
    fn default() -> Self {
        Self::Kernel(None)
    }
}

impl Record {
    pub(crate) fn user(id: u64, record: UserRecord) -> Self {
        Self {
            id,
            owner: Owner::User { _page: record },
        }
    }

    pub(crate) fn writer(&self) -> RecordWriter {
        RecordWriter(match &self.owner {
            Owner::Kernel(Some(record)) => Some((record.page.clone(), record.offset)),
            _ => None,
        })
    }
}

/// Writes a kernel record, in any context. It does nothing for a record that the card lacks.
pub(crate) struct RecordWriter(Option<(Arc<Buffer>, usize)>);

impl RecordWriter {
    /// Writes word 0 or 1, after all earlier writes to the queue.
    #[inline]
    pub(crate) fn word(&self, index: usize, bytes: &[u8]) -> Result {
        let Some((page, offset)) = &self.0 else {
            return Ok(());
        };
        dma_mb(Write);
        page.write(
            offset + index * 4,
            bytes.get(index * 4..index * 4 + 4).ok_or(EINVAL)?,
        )
    }

    /// Writes both words at once.
    pub(crate) fn whole(&self, bytes: [u8; 8]) -> Result {
        self.0
            .as_ref()
            .map_or(Ok(()), |(page, offset)| page.write64(*offset, bytes))
    }
}

struct KernelRecord {
    owner: Arc<KernelRecords>,
    group: usize,
    id: u32,
    page: Arc<Buffer>,
    offset: usize,
}

impl Drop for KernelRecord {
    fn drop(&mut self) {
        // The offset was checked when the record was first written.
        let _ = self.page.write64(self.offset, [0; 8]);
        self.owner.groups.lock()[self.group]
            .ids
            .free_and_rewind(self.id);
    }
}

struct Page {
    _loan: Option<Loan<UnmapIcm>>,
    memory: Arc<Buffer>,
}

struct Group {
    ids: Ids,
    /// They stay until the driver is unbound.
    pages: KVec<Page>,
}

/// The records of the kernel's queues.
///
/// A mem-free card scans a UAR's records for doorbells that it has missed. It expects those that
/// go with a doorbell to grow from the start, and all others from the end.
#[pin_data]
pub(crate) struct KernelRecords {
    #[pin]
    groups: Mutex<[Group; 2]>,
    uarc: u64,
    card: Arc<Card>,
}

impl KernelRecords {
    pub(crate) fn new(card: &Arc<Card>, plan: &Plan, uar: u32) -> Result<Arc<Self>> {
        let count = match card.format() {
            Format::Tavor => 0,
            Format::MemFree => RECORDS_PER_GROUP,
            Format::ConnectX => plan.qp.count + plan.cq.count + plan.srq.count,
        };
        let group = || {
            Ids::new(0..count).map(|ids| Group {
                ids,
                pages: KVec::new(),
            })
        };
        let groups = [group()?, group()?];
        let init = pin_init!(Self { groups <- new_mutex!(groups), uarc: uarc_address(plan, uar), card: card.clone() });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Makes the record of this `kind` for object `number`, if the card has such records.
    pub(crate) fn alloc(self: &Arc<Self>, kind: RecordType, number: u32) -> Result<Record> {
        let with_doorbell = kind == RecordType::CQ_ARM || kind == RecordType::SQ;
        let memfree = match self.card.format() {
            Format::MemFree => true,
            Format::ConnectX if !with_doorbell => false,
            _ => return Ok(Record::default()),
        };
        let memory = KBox::new_uninit(GFP_KERNEL)?;
        let group = usize::from(!with_doorbell);
        let (id, index, page) = {
            let mut groups = self.groups.lock();
            let Group { ids, pages } = &mut groups[group];
            let id = ids.alloc()?.0;
            let index = if memfree && !with_doorbell {
                RECORDS_PER_UAR - 1 - id
            } else {
                id
            };
            let page = self.page(
                pages,
                id / RECORDS_PER_PAGE,
                memfree.then_some(index / RECORDS_PER_PAGE),
            );
            (id, index, page.inspect_err(|_| ids.free_and_rewind(id))?)
        };
        let offset = (index % RECORDS_PER_PAGE * RECORD_SIZE) as usize;
        let record = KBox::write(
            memory,
            KernelRecord {
                owner: self.clone(),
                group,
                id,
                page,
                offset,
            },
        );
        let id = if memfree {
            record.page.write64(
                offset,
                DoorbellRecord {
                    number,
                    kind,
                    ..Default::default()
                }
                .encode(),
            )?;
            index.into()
        } else {
            record.page.dma_address(offset)?
        };
        Ok(Record {
            id,
            owner: Owner::Kernel(Some(record)),
        })
    }

    /// A group's page `nth`, which is at most its next one. A new one is mapped as page `mapped`.
    fn page(&self, pages: &mut KVec<Page>, nth: u32, mapped: Option<u32>) -> Result<Arc<Buffer>> {
        if nth as usize == pages.len() {
            let memory = Arc::new(
                Buffer::new(&self.card.function, RECORD_PAGE_SIZE as usize)?,
                GFP_KERNEL,
            )?;
            let loan = mapped
                .map(|page| map_page(&self.card, self.uarc, page, memory.dma_address(0)?))
                .transpose()?;
            pages.push(
                Page {
                    _loan: loan,
                    memory,
                },
                GFP_KERNEL,
            )?;
        }
        Ok(pages.get(nth as usize).ok_or(EINVAL)?.memory.clone())
    }
}
