// SPDX-License-Identifier: GPL-2.0

//! Mem-free doorbell records, and the CQs that are run by them.
//!
//! The card finds a record by its index among those of a UAR, whose pages are mapped into ICM. It
//! scans them for doorbells that it has missed. So the records that go with a doorbell grow from the
//! start, and all others from the end.

use super::MemFree;
use crate::{
    cmd::Loan,
    hw::mthca::{cq::CqMode, queue::RecordMode, CqRecords},
    icm::{arm_doorbell, commands::UnmapIcm, map_at, Hca, Number},
    prelude::*,
    queue::{
        doorbell, ArmRequest, Doorbells, RecordPool, RECORDS_PER_PAGE, RECORD_PAGE_SIZE,
        RECORD_SIZE,
    },
};
use prm::{
    infinihost::{CqContext, DoorbellRecord, RecordType},
    profile::UARC_SIZE,
    regs::CqDoorbell,
};

pub(crate) const RECORDS_PER_UAR: u32 = UARC_SIZE / RECORD_SIZE;
const PAGES_PER_UAR: u32 = UARC_SIZE / RECORD_PAGE_SIZE;
/// The most of the kernel's records in each group. The card finds a group's end by a page that is
/// not mapped, so the two must never meet.
const RECORDS_PER_GROUP: u32 = (PAGES_PER_UAR / 2 - 1) * RECORDS_PER_PAGE;
kernel::static_assert!(2 * RECORDS_PER_GROUP.div_ceil(RECORDS_PER_PAGE) < PAGES_PER_UAR);

pub(super) type Record = doorbell::Record<Loan<UnmapIcm>>;

/// Shows the memory at `dma_address` as page `page` of the records of `uar`.
pub(crate) fn map_page(
    hca: &Hca,
    uar: &Number,
    page: u32,
    dma_address: u64,
) -> Result<Loan<UnmapIcm>> {
    let size = u64::from(RECORD_PAGE_SIZE);
    let start = hca.plan.uarc.base + u64::from(uar.value) * u64::from(UARC_SIZE);
    let (address, blocks) = (start + u64::from(page) * size, [(dma_address, size)]);
    map_at(&hca.engine, address, size, blocks.into_iter())
}

/// Sets the count of WQEs that have been posted, or of CQEs that have been read.
#[inline(always)]
pub(super) fn set_counter(record: &Record, counter: u32) -> Result {
    let words = DoorbellRecord {
        counter,
        ..Default::default()
    };
    record.write_word(0, &words.encode())
}

pub(super) struct KernelRecords {
    from_start: Arc<RecordPool<Loan<UnmapIcm>>>,
    from_end: Arc<RecordPool<Loan<UnmapIcm>>>,
}

impl KernelRecords {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            from_start: RecordPool::new(RECORDS_PER_GROUP, false)?,
            from_end: RecordPool::new(RECORDS_PER_GROUP, true)?,
        })
    }
}

impl RecordMode for MemFree {
    type Record = Record;
    type RecordIndex = u32;

    fn record(&self, hca: &Hca, kind: RecordType, number: u32) -> Result<(u32, Record)> {
        let has_doorbell = matches!(kind, RecordType::CQ_ARM | RecordType::SQ);
        let pool = match has_doorbell {
            true => &self.records.from_start,
            false => &self.records.from_end,
        };
        let place = |nth, count: u32| if has_doorbell { nth } else { count - 1 - nth };
        let record = pool.alloc(|nth| {
            let page = hca.queue_buffer(RECORD_PAGE_SIZE)?;
            let (nth, address) = (place(nth, PAGES_PER_UAR), page.dma_address(0)?);
            Ok((map_page(hca, &hca.uar, nth, address)?, page))
        })?;
        let words = DoorbellRecord {
            number,
            kind,
            ..Default::default()
        };
        record.write(words.encode())?;
        Ok((place(record.id, RECORDS_PER_UAR), record))
    }
}

impl CqMode for MemFree {
    fn own_cq_context(records: CqRecords<u32>) -> CqContext {
        CqContext {
            ci_record: records.consumer,
            arm_record: records.arm,
            ..Default::default()
        }
    }

    #[inline(always)]
    fn update_cq(_: &Doorbells, _cqn: u32, record: &Record, consumer: u32, _freed: u32) -> Result {
        set_counter(record, consumer)
    }

    #[inline(always)]
    fn prepare_arm(cqn: u32, record: &Record, request: ArmRequest) -> Result<CqDoorbell> {
        let doorbell = arm_doorbell(cqn, request);
        let words = DoorbellRecord {
            counter: request.consumer,
            number: cqn,
            kind: RecordType::CQ_ARM,
            sequence: doorbell.sequence,
            command: doorbell.command,
        };
        record.write(words.encode()).map(|()| doorbell)
    }
}
