// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's regions, completion queues and shared receive queues.

use super::InfiniHost;
use crate::{
    cmd::{
        commands::{Hw2SwCq, Hw2SwSrq, ModifyCq, QuerySrq, Sw2HwCq, Sw2HwMpt, Sw2HwSrq},
        Loan,
    },
    context::User,
    hca::Hca,
    queue::{Backing, Mapping},
    record::Record,
    ring::Entry,
    verbs::{
        cq::{CqHal, CqSetup},
        mr::{region_entry, MemoryHal, Protection, Shape},
        poll::{self, Poller, Position, Reaped},
        srq::{SrqHal, SrqSetup},
    },
};
use core::marker::PhantomData;
use kernel::prelude::*;
use prm::{
    infinihost::{self as hw, Cqe, DoorbellRecord, ErrorCqe, Link, Mpt, RecordType},
    regs::{CqCommand, CqDoorbell, TavorCqCommand, CQ_DOORBELL},
    wqe::{SendOpcode, Syndrome, INVALID_LKEY, TAVOR_INVALID_LKEY},
    Layout,
};
use rdma::{
    context::Udata,
    cq::{Completion, CompletionFlags, Opcode},
};
use rhca_uapi::mthca as abi;

/// The modifier of RESIZE_CQ.
const RESIZE: u8 = 1;

impl InfiniHost {
    /// Takes a process's region and, on a mem-free card, its records: each a page and an index.
    pub(super) fn user_backing(
        &self,
        user: &User<'_>,
        lkey: u32,
        pd: u32,
        offered: &[(u64, u32)],
    ) -> Result<Backing> {
        let mapping = Mapping::registered(user.context, lkey, pd)?;
        let mut records: [Record; 2] = Default::default();
        for (record, &(page, index)) in records.iter_mut().zip(offered).filter(|_| self.memfree) {
            *record = user.context.record_in(user.memory, page, index)?;
        }
        Ok(Backing {
            mapping,
            records,
            uar: user.context.uar.value,
        })
    }
}

impl MemoryHal for InfiniHost {
    fn check_user_mr(&self, data: Udata<'_>) -> Result {
        // Old providers pass nothing.
        match data.read_at_least::<abi::RegMr>(0)?.mr_attrs & !abi::MR_DMASYNC {
            0 => Ok(()),
            _ => Err(EOPNOTSUPP),
        }
    }

    fn keys(&self, tagged: u32) -> (u32, u32) {
        if !self.memfree {
            // In an SRQ these keys end a scatter list. On a mem-free card they name reserved entries.
            let ends_list = [INVALID_LKEY, TAVOR_INVALID_LKEY].contains(&tagged);
            let key = tagged | (u32::from(ends_list) << 31);
            return (key, key);
        }
        let stored = if self.sinai {
            (tagged & 0x7f_ffff) | ((tagged & 8) << 20)
        } else {
            tagged
        };
        (stored, stored.rotate_left(8))
    }

    fn give_mpt(&self, hca: &Hca, protection: &Protection) -> Result {
        let (mtt_address, log_page_size) = match protection.shape {
            Shape::Physical => (0, 0),
            Shape::Pages { run, .. } => (
                hca.plan.mtt.base + run.offset(&hca.plan.mtt),
                run.page_shift.checked_sub(12).ok_or(EINVAL)?.try_into()?,
            ),
            Shape::Fast { .. } | Shape::Window(_) => return Err(EOPNOTSUPP),
        };
        let rest = Mpt {
            status: hw::MPT_SOFTWARE_OWNS,
            mtt_address,
            log_page_size,
            ..Default::default()
        };
        let (index, entry) = (protection.index, region_entry!(Mpt, protection, rest));
        hca.card.run(&Sw2HwMpt { index, entry }).map(drop)
    }
}

/// What a successful receive says.
fn received(cqe: &Cqe) -> Completion {
    // The low bits of the opcode of the message's last packet.
    let (opcode, has_immediate) = match cqe.opcode & 0x1f {
        0x03 | 0x05 => (Opcode::Recv, true),
        0x09 | 0x0b => (Opcode::RecvWrite, true),
        _ => (Opcode::Recv, false),
    };
    let checksum_ok = cqe.ip_ok && (cqe.checksum_high, cqe.checksum_low) == (0xff, 0xff);
    Completion {
        opcode,
        flags: CompletionFlags::IMMEDIATE.when(has_immediate)
            | CompletionFlags::GRH.when(cqe.grh)
            | CompletionFlags::CHECKSUM_OK.when(checksum_ok),
        length: cqe.byte_count,
        extra: cqe.immediate,
        source_qpn: cqe.remote_qpn,
        source_lid: cqe.remote_lid,
        sl: cqe.sl,
        path_bits: cqe.path_bits,
        pkey_index: (cqe.immediate >> 16) as u16,
        ..poll::RECEIVED
    }
}

impl CqHal for InfiniHost {
    fn cqe_stride(&self) -> usize {
        Cqe::SIZE
    }

    fn user_cq(&self, user: &User<'_>, _: u64) -> Result<Backing> {
        let request: abi::CreateCq = user.data.read()?;
        let records = [
            (request.set_db_page, request.set_db_index),
            (request.arm_db_page, request.arm_db_index),
        ];
        self.user_backing(user, request.lkey, request.pdn, &records)
    }

    fn give_cq(&self, hca: &Hca, setup: &CqSetup<'_>) -> Result<Loan<Hw2SwCq>> {
        if setup.timestamps {
            return Err(EOPNOTSUPP);
        }
        let (
            cqn,
            Backing {
                mapping,
                records,
                uar,
            },
        ) = (setup.cqn, setup.backing);
        let context = hw::CqContext {
            translate: true,
            log_size: setup.log_size,
            uar: *uar,
            error_eqn: setup.error_eqn,
            eqn: setup.eqn,
            pd: mapping.pd(),
            lkey: mapping.lkey,
            cqn,
            ci_record: records[0].id.try_into()?,
            arm_record: records[1].id.try_into()?,
            ..Default::default()
        };
        hca.card
            .lend(&Sw2HwCq { cqn, context }, Hw2SwCq::infinihost(cqn))
    }

    fn resize_cq(
        &self,
        hca: &Hca,
        user: &User<'_>,
        cqn: u32,
        log_size: u8,
        old: &Mapping,
    ) -> Result<Mapping> {
        let new = Mapping::registered(
            user.context,
            user.data.read::<abi::ResizeCq>()?.lkey,
            old.pd(),
        )?;
        let context = hw::CqContext {
            log_size,
            lkey: new.lkey,
            ..Default::default()
        };
        hca.card.run(&ModifyCq {
            cqn,
            context,
            what: RESIZE,
        })?;
        Ok(new)
    }

    fn parse_cqe(&self, entry: &Entry) -> Reaped {
        let cqe = Cqe::decode(entry);
        let (is_send, completion) = match cqe.opcode {
            hw::CQE_SEND_ERROR | hw::CQE_RECEIVE_ERROR => {
                let (error, is_send) = (ErrorCqe::decode(entry), cqe.opcode == hw::CQE_SEND_ERROR);
                (
                    is_send,
                    poll::failed(error.syndrome, error.vendor_error, is_send),
                )
            }
            opcode if cqe.is_send => (true, poll::sent(SendOpcode(opcode), cqe.byte_count)),
            _ => (false, received(&cqe)),
        };
        Reaped {
            qpn: cqe.qpn,
            is_send,
            position: Position::Offset(cqe.wqe),
            completion,
        }
    }

    /// Tavor gives one entry for the rest of a chain, and says how many doorbells that covers.
    fn flush_next(&self, entry: &mut Entry, link: &[u8; 8]) -> bool {
        let (link, error) = (Link::decode(link), ErrorCqe::decode(entry));
        let is_error = matches!(error.opcode, hw::CQE_SEND_ERROR | hw::CQE_RECEIVE_ERROR);
        match error.doorbell_count.checked_sub(link.doorbell.into()) {
            Some(doorbell_count) if !self.memfree && is_error && link.size != 0 => {
                let wqe = (link.address << 6) | u32::from(link.size);
                ErrorCqe {
                    syndrome: Syndrome::FLUSHED,
                    doorbell_count,
                    wqe,
                    ..error
                }
                .encode_into(entry);
                true
            }
            _ => false,
        }
    }

    fn update_cq(&self, hca: &Hca, cq: &Poller, consumer: u32, freed: u32) -> Result {
        if self.memfree {
            return cq.records[0].word(
                0,
                &DoorbellRecord {
                    counter: consumer,
                    ..Default::default()
                }
                .encode(),
            );
        }
        let doorbell = CqDoorbell {
            sequence: 0,
            command: TavorCqCommand::INCREMENT_CI.0,
            cqn: cq.cqn,
            param: freed.wrapping_sub(1),
        };
        hca.ring(CQ_DOORBELL, doorbell.encode())
    }

    fn arm_cq(
        &self,
        hca: &Hca,
        cq: &Poller,
        consumer: u32,
        sequence: u8,
        solicited_only: bool,
    ) -> Result {
        let doorbell = if self.memfree {
            let command = if solicited_only {
                CqCommand::ARM_SOLICITED
            } else {
                CqCommand::ARM
            }
            .0;
            cq.records[1].whole(
                DoorbellRecord {
                    counter: consumer,
                    number: cq.cqn,
                    kind: RecordType::CQ_ARM,
                    sequence,
                    command,
                }
                .encode(),
            )?;
            CqDoorbell {
                sequence,
                command,
                cqn: cq.cqn,
                param: consumer,
            }
        } else {
            let command = if solicited_only {
                TavorCqCommand::ARM_SOLICITED
            } else {
                TavorCqCommand::ARM
            }
            .0;
            CqDoorbell {
                sequence: 0,
                command,
                cqn: cq.cqn,
                param: u32::MAX,
            }
        };
        hca.ring(CQ_DOORBELL, doorbell.encode())
    }
}

impl SrqHal for InfiniHost {
    fn user_srq(&self, user: &User<'_>, pd: u32, _: u64) -> Result<Backing> {
        let request: abi::CreateSrq = user.data.read()?;
        self.user_backing(
            user,
            request.lkey,
            pd,
            &[(request.db_page, request.db_index)],
        )
    }

    fn give_srq(&self, hca: &Hca, setup: &SrqSetup<'_>) -> Result<Loan<Hw2SwSrq>> {
        let SrqSetup {
            srqn,
            pd,
            eqn,
            shape,
            backing,
            ..
        } = *setup;
        let (lkey, uar) = (backing.mapping.lkey, backing.uar);
        if self.memfree {
            let (log_size, log_stride, record) = (
                shape.log_count(),
                shape.log_stride(),
                backing.records[0].id.try_into()?,
            );
            let context = hw::MemfreeSrqContext {
                log_size,
                srqn,
                lkey,
                record,
                log_stride,
                uar,
                eqn,
                pd,
                ..Default::default()
            };
            hca.card
                .lend(&Sw2HwSrq { srqn, context }, Hw2SwSrq::infinihost(srqn))
        } else {
            let context = hw::TavorSrqContext {
                descriptor_size: 1 << shape.log_stride(),
                pd,
                lkey,
                uar,
                ..Default::default()
            };
            hca.card
                .lend(&Sw2HwSrq { srqn, context }, Hw2SwSrq::infinihost(srqn))
        }
    }

    fn srq_limit(&self, hca: &Hca, srqn: u32) -> Result<u16> {
        Ok(match self.memfree {
            true => {
                hca.card
                    .run(&QuerySrq {
                        srqn,
                        reply: PhantomData::<hw::MemfreeSrqContext>,
                    })?
                    .limit
            }
            false => {
                hca.card
                    .run(&QuerySrq {
                        srqn,
                        reply: PhantomData::<hw::TavorSrqContext>,
                    })?
                    .limit
            }
        })
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_flush)]
mod tests {
    use super::*;

    fn family(memfree: bool) -> InfiniHost {
        InfiniHost {
            memfree,
            sinai: false,
            _firmware: None,
            _memory: None,
        }
    }

    fn failed_send(doorbell_count: u16) -> Entry {
        let (syndrome, opcode) = (Syndrome::RETRY_EXCEEDED, hw::CQE_SEND_ERROR);
        ErrorCqe {
            qpn: 7,
            syndrome,
            doorbell_count,
            wqe: 0x40,
            opcode,
            ..Default::default()
        }
        .encode()
    }

    fn link(address: u32, doorbell: bool, size: u8) -> [u8; 8] {
        Link {
            address,
            doorbell,
            size,
            ..Default::default()
        }
        .encode()
    }

    #[test]
    fn tavor_flushes_the_doorbells_that_an_entry_covers() {
        let (tavor, mut entry) = (family(false), failed_send(1));
        for (address, doorbell) in [(2, false), (3, true), (4, false)] {
            assert!(tavor.flush_next(&mut entry, &link(address, doorbell, 2)));
            let reaped = tavor.parse_cqe(&entry);
            assert!(reaped.qpn == 7 && reaped.is_send);
            assert!(reaped.completion.status == rdma::cq::Status::Flushed);
            assert!(matches!(reaped.position, Position::Offset(offset) if offset >> 6 == address));
        }
        assert!(!tavor.flush_next(&mut entry, &link(5, true, 2)));
    }

    #[test]
    fn nothing_follows_the_end_of_a_chain_or_a_memfree_entry() {
        assert!(!family(false).flush_next(&mut failed_send(1), &link(2, false, 0)));
        assert!(!family(true).flush_next(&mut failed_send(1), &link(2, false, 2)));
    }
}
