// SPDX-License-Identifier: GPL-2.0

//! mlx5's completion queues (CQs).

use super::{
    commands::{inline, WithContext},
    Kind, Mlx5, Object, PageList, Record,
};
use crate::{
    prelude::*,
    queue::{ArmRequest, CqOwner, ListedCq, Owners, RingFormat},
};
use prm::mlx5::{self as hw, CqArm, CqContext, CqRecord, Cqe, CqeOpcode, CqeTail, Opcode};

// The words of a CQ's doorbell record.
const CONSUMER_WORD: usize = 0;
const ARM_WORD: usize = 1;
/// The sequence number in the record of a CQ that has never been armed.
const UNARMED_SEQUENCE: u8 = 2;

const TAIL: usize = Cqe::SIZE - CqeTail::SIZE;

pub(crate) struct Cqes;

impl RingFormat for Cqes {
    const IS_PASS_PARITY: bool = true;
    const UNUSED: usize = 16;

    type Entry = [u8; Cqe::SIZE];

    /// An entry that has never been written is known by its opcode.
    #[inline(always)]
    fn owner(entry: &Self::Entry) -> bool {
        let tail = CqeTail::decode(&entry[TAIL..]);
        tail.owner || tail.opcode == CqeOpcode::INVALID
    }

    fn set_owner(entry: &mut Self::Entry, owner: bool) {
        let tail = &mut entry[TAIL..];
        CqeTail {
            owner,
            ..CqeTail::decode(tail)
        }
        .encode_into(tail);
    }

    fn empty() -> Self::Entry {
        let tail = CqeTail {
            opcode: CqeOpcode::INVALID,
            ..Default::default()
        };
        Cqe {
            tail,
            ..Default::default()
        }
        .encode()
    }
}

/// A CQ that the card has. Its memory must outlive it.
pub(crate) struct Cq {
    // In teardown order.
    _listed: ListedCq,
    object: Object,
}

impl Cq {
    /// Makes a CQ in `pages`, whose events go to `owner` on a completion `vector`.
    pub(crate) fn new(
        hw: &Mlx5,
        (owners, vector): (&Owners, usize),
        context: CqContext,
        pages: &PageList,
        owner: Arc<dyn CqOwner>,
    ) -> Result<Self> {
        let vector = owners.vectors.get(vector).ok_or(EINVAL)?;
        let context = CqContext {
            eqn: vector.eqn.into(),
            page_offset: pages.offset,
            log_page_size: pages.log_size,
            ..context
        };
        let object = hw
            .objects
            .create(Kind::Cq, &hw::CreateCq { context }, pages)?;
        Ok(Self {
            _listed: owners.list_cq(object.number, vector, owner)?,
            object,
        })
    }

    pub(crate) fn cqn(&self) -> u32 {
        self.object.number
    }

    fn modify(
        &self,
        op_modifier: u16,
        fields: u32,
        context: CqContext,
        pages: &PageList,
    ) -> Result {
        let command = WithContext {
            opcode: Opcode::MODIFY_CQ,
            op_modifier,
            arguments: inline(&hw::ModifyCq {
                cqn: self.cqn(),
                fields,
            })?,
            context: &hw::CreateCq { context },
            pages: pages.bytes(),
        };
        self.object.engine().run(&command).map(drop)
    }

    /// Moves the CQ to a ring of `1 << log_size` entries in `pages`.
    pub(crate) fn resize(&self, log_size: u8, stride: hw::CqeStride, pages: &PageList) -> Result {
        let context = CqContext {
            stride,
            log_size,
            log_page_size: pages.log_size,
            page_offset: pages.offset,
            ..Default::default()
        };
        self.modify(hw::RESIZE_CQ, hw::CQ_RING, context, pages)
    }

    /// Delays the CQ's event until it has `max_count` CQEs, or for `period` microseconds.
    pub(crate) fn moderate(&self, max_count: u16, period: u16) -> Result {
        let context = CqContext {
            max_count,
            period,
            ..Default::default()
        };
        let fields = hw::CQ_PERIOD | hw::CQ_MAX_COUNT;
        self.modify(hw::MODERATE_CQ, fields, context, &PageList::default())
    }

    /// Takes the doorbell record of a kernel CQ.
    pub(crate) fn new_record(hw: &Mlx5) -> Result<Record> {
        let arm = CqArm {
            sequence: UNARMED_SEQUENCE,
            ..Default::default()
        };
        let record = hw.record()?;
        record.write(CqRecord { consumer: 0, arm }.encode())?;
        Ok(record)
    }

    /// Tells the card that a kernel CQ has been read up to `consumer`.
    #[inline(always)]
    pub(crate) fn update(record: &Record, consumer: u32) -> Result {
        let words = CqRecord {
            consumer,
            ..Default::default()
        };
        record.write_word(CONSUMER_WORD, &words.encode())
    }

    /// Returns false if the card has been stopped.
    #[inline(always)]
    pub(crate) fn arm(hw: &Mlx5, cqn: u32, record: &Record, request: ArmRequest) -> Result<bool> {
        let arm = CqArm {
            // This card counts from 0. The field keeps the low two bits.
            sequence: request.sequence.wrapping_sub(1),
            solicited: request.solicited_only,
            consumer: request.consumer,
        };
        record.write_word(ARM_WORD, &CqRecord { consumer: 0, arm }.encode())?;
        hw.doorbells
            .try_ring64(hw::CQ_DOORBELL, hw::CqDoorbell { arm, cqn }.encode())
    }
}
