// SPDX-License-Identifier: GPL-2.0

//! ConnectX's regions, windows, completion queues and shared receive queues.

use super::{ring, ConnectX};
use crate::{
    cmd::{
        commands::{Hw2SwCq, Hw2SwSrq, ModifyCq, QuerySrq, Sw2HwCq, Sw2HwMpt, Sw2HwSrq},
        Loan,
    },
    context::User,
    hca::{Family, Hca},
    queue::{Backing, Mapping},
    ring::Entry,
    verbs::{
        cq::{CqHal, CqSetup},
        mr::{region_entry, MemoryHal, Protection, Shape},
        poll::{self, Poller, Position, Reaped},
        srq::{SrqHal, SrqSetup},
    },
};
use core::marker::PhantomData;
use kernel::{prelude::*, sync::atomic::Relaxed};
use prm::{
    connectx::{self as hw, CqRecord, Cqe, CqeError, Mpt, ReceiveOpcode, ReceiveRecord},
    regs::{CqCommand, CqDoorbell, CQ_DOORBELL},
    wqe::SendOpcode,
    Layout,
};
use rdma::{
    cq::{Completion, CompletionFlags, Opcode},
    mr::{Access, WindowType},
};
use rhca_uapi::mlx4 as abi;

/// Pins a process's queue of `size` bytes, and its record of `record.1` bytes at `record.0`.
pub(super) fn user_backing(
    user: &User<'_>,
    (address, size): (u64, u64),
    access: Access,
    record: Option<(u64, usize)>,
) -> Result<Backing> {
    let mapping = Mapping::pinned(&user.context.hca, user.memory, address, size, access)?;
    let record = record
        .map(|(address, size)| user.context.record_at(user.memory, address, size as u64))
        .transpose()?;
    Ok(Backing {
        mapping,
        records: [record.unwrap_or_default(), Default::default()],
        uar: user.context.uar.value,
    })
}

impl MemoryHal for ConnectX {
    fn give_mpt(&self, hca: &Hca, protection: &Protection) -> Result {
        let invalidates = Mpt {
            local_invalidate: true,
            remote_invalidate: true,
            ..Default::default()
        };
        let region = Mpt {
            status: hw::MPT_SOFTWARE_OWNS,
            bind: protection.access.has(Access::MW_BIND),
            ..invalidates
        };
        let (index, key, pd) = (protection.index, protection.key, protection.pd);
        let entry = match protection.shape {
            Shape::Physical => region_entry!(
                Mpt,
                protection,
                Mpt {
                    log_page_size: 12,
                    ..region
                }
            ),
            Shape::Pages { run, .. } => region_entry!(
                Mpt,
                protection,
                Mpt {
                    mtt_address: run.offset(&hca.plan.mtt),
                    log_page_size: run.page_shift,
                    ..region
                }
            ),
            Shape::Fast { run, pages } => {
                let free = Mpt {
                    status: hw::MPT_FREE,
                    fast_register: true,
                    remote_access: true,
                    mtt_address: run.offset(&hca.plan.mtt),
                    mtt_size: pages,
                    ..region
                };
                // The request that registers it gives all its rights.
                Mpt {
                    local_read: false,
                    ..region_entry!(Mpt, protection, free)
                }
            }
            Shape::Window(WindowType::One) => Mpt {
                key,
                pd,
                ..Default::default()
            },
            Shape::Window(WindowType::Two) => Mpt {
                status: hw::MPT_FREE,
                bound_to_qp: true,
                key,
                pd,
                ..invalidates
            },
        };
        hca.card.run(&Sw2HwMpt { index, entry }).map(drop)
    }
}

/// What a successful receive says.
fn received(cqe: &Cqe) -> Completion {
    let (opcode, extra) = match ReceiveOpcode(cqe.opcode) {
        ReceiveOpcode::RDMA_WRITE_IMM => (Opcode::RecvWrite, CompletionFlags::IMMEDIATE),
        ReceiveOpcode::SEND_IMM => (Opcode::Recv, CompletionFlags::IMMEDIATE),
        ReceiveOpcode::SEND_INVALIDATE => (Opcode::Recv, CompletionFlags::INVALIDATE),
        _ => (Opcode::Recv, CompletionFlags::NONE),
    };
    let checksum_ok =
        cqe.l4_checksum_ok || (cqe.ip_ok && (cqe.tcp || cqe.udp) && cqe.checksum == 0xffff);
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
        pkey_index: (cqe.immediate & 0x7f) as u16,
        ..poll::RECEIVED
    }
}

impl CqHal for ConnectX {
    fn cqe_stride(&self) -> usize {
        self.cqe_stride
    }

    fn user_cq(&self, user: &User<'_>, size: u64) -> Result<Backing> {
        let request: abi::CreateCq = user.data.read()?;
        user_backing(
            user,
            (request.buf_addr, size),
            Access::LOCAL_WRITE,
            Some((request.db_addr, CqRecord::SIZE)),
        )
    }

    fn give_cq(&self, hca: &Hca, setup: &CqSetup<'_>) -> Result<Loan<Hw2SwCq>> {
        if setup.timestamps && self.clock_khz.load(Relaxed) == 0 {
            return Err(EOPNOTSUPP);
        }
        let CqSetup {
            cqn,
            log_size,
            eqn,
            timestamps,
            backing,
            ..
        } = *setup;
        let (uar, ring, record) = (
            self.uar_number(backing.uar),
            ring(backing.mapping.mtt()?)?,
            backing.records[0].id,
        );
        let context = hw::CqContext {
            timestamps,
            log_size,
            uar,
            eqn,
            ring,
            record,
            ..Default::default()
        };
        hca.card
            .lend(&Sw2HwCq { cqn, context }, Hw2SwCq::connectx(cqn))
    }

    fn resize_cq(
        &self,
        hca: &Hca,
        user: &User<'_>,
        cqn: u32,
        log_size: u8,
        _: &Mapping,
    ) -> Result<Mapping> {
        let (address, size) = (
            user.data.read::<abi::ResizeCq>()?.buf_addr,
            (self.cqe_stride as u64) << log_size,
        );
        let new = Mapping::pinned(hca, user.memory, address, size, Access::LOCAL_WRITE)?;
        let context = hw::CqContext {
            log_size,
            ring: ring(new.mtt()?)?,
            ..Default::default()
        };
        hca.card.run(&ModifyCq {
            cqn,
            context,
            what: hw::MODIFY_CQ_RESIZE,
        })?;
        Ok(new)
    }

    fn moderate_cq(&self, hca: &Hca, cqn: u32, max_count: u16, period: u16) -> Result {
        let context = hw::CqContext {
            max_count,
            period,
            ..Default::default()
        };
        hca.card
            .run(&ModifyCq {
                cqn,
                context,
                what: hw::MODIFY_CQ_MODERATE,
            })
            .map(drop)
    }

    fn parse_cqe(&self, entry: &Entry) -> Reaped {
        let cqe = Cqe::decode(entry);
        let completion = match cqe.opcode {
            hw::CQE_ERROR => {
                let error = CqeError::decode(entry);
                poll::failed(error.syndrome, error.vendor_error, cqe.is_send)
            }
            opcode if cqe.is_send => poll::sent(SendOpcode(opcode), cqe.byte_count),
            _ => received(&cqe),
        };
        Reaped {
            qpn: cqe.qpn,
            is_send: cqe.is_send,
            position: Position::Index(cqe.wqe_index),
            completion,
        }
    }

    fn update_cq(&self, _: &Hca, cq: &Poller, consumer_index: u32, _freed: u32) -> Result {
        cq.records[0].word(
            0,
            &CqRecord {
                consumer_index,
                ..Default::default()
            }
            .encode(),
        )
    }

    fn arm_cq(
        &self,
        hca: &Hca,
        cq: &Poller,
        consumer: u32,
        sequence: u8,
        solicited_only: bool,
    ) -> Result {
        let command = if solicited_only {
            CqCommand::ARM_SOLICITED
        } else {
            CqCommand::ARM
        }
        .0;
        let arm_index = consumer & 0xff_ffff;
        cq.records[0].word(
            1,
            &CqRecord {
                sequence,
                command,
                arm_index,
                ..Default::default()
            }
            .encode(),
        )?;
        hca.ring(
            CQ_DOORBELL,
            CqDoorbell {
                sequence,
                command,
                cqn: cq.cqn,
                param: arm_index,
            }
            .encode(),
        )
    }
}

impl SrqHal for ConnectX {
    fn user_srq(&self, user: &User<'_>, _pd: u32, size: u64) -> Result<Backing> {
        let request: abi::CreateSrq = user.data.read()?;
        user_backing(
            user,
            (request.buf_addr, size),
            Access::NONE,
            Some((request.db_addr, ReceiveRecord::SIZE)),
        )
    }

    fn give_srq(&self, hca: &Hca, setup: &SrqSetup<'_>) -> Result<Loan<Hw2SwSrq>> {
        let SrqSetup {
            srqn,
            pd,
            shape,
            xrc,
            backing,
            ..
        } = *setup;
        // A plain queue is in the last reserved domain, which no target can be in.
        let (xrcd, cqn) = xrc.unwrap_or((hca.limits.xrcds.reserved - 1, 0));
        let context = hw::SrqContext {
            log_size: shape.log_count(),
            log_stride: shape.log_stride(),
            srqn,
            xrcd: xrcd.try_into()?,
            cqn,
            ring: ring(backing.mapping.mtt()?)?,
            pd,
            record: backing.records[0].id,
            ..Default::default()
        };
        hca.card
            .lend(&Sw2HwSrq { srqn, context }, Hw2SwSrq::connectx(srqn))
    }

    fn srq_limit(&self, hca: &Hca, srqn: u32) -> Result<u16> {
        Ok(hca
            .card
            .run(&QuerySrq {
                srqn,
                reply: PhantomData::<hw::SrqContext>,
            })?
            .limit)
    }
}
