// SPDX-License-Identifier: GPL-2.0

//! ConnectX's attributes, mappings and event queues.

use super::{counters, ring, ConnectX, UAR_SHIFT};
use crate::{
    cmd::{
        commands::{Hw2SwEq, SetNode, Sw2HwEq},
        Loan,
    },
    eq::{lower_intx, EventHal},
    hca::Hca,
    queue::Mapping,
    verbs::{device::DeviceHal, mr::MAX_FAST_PAGES},
};
use core::fmt;
use kernel::{page::PAGE_SIZE, prelude::*, str::CString, sync::atomic::Relaxed};
use prm::{
    checked::Location,
    cmd::cap,
    connectx::{self as hw, bmme},
    event::{Eqe, EventType},
    regs::{self, ConnectxEqDoorbell},
    Layout,
};
use rdma::{
    attr::{DeviceAttr, DeviceCaps, KernelCaps, Moderation},
    context::{IoPage, MapMode, Udata},
    counters::{Counter, Scope},
    device::{NodeDesc, Provider},
};
use rhca_uapi::mlx4 as abi;

/// Completions have 48 bits of the clock.
const TIMESTAMP_MASK: u64 = (1 << 48) - 1;
/// A read's descriptor must fit in 512 bytes.
const MAX_READ_SGE: u32 = (512 - 32) / 16;
/// The first revision of the chip cannot segment.
const REVISION_A0: u32 = 0xa0;

impl ConnectX {
    /// The clock, if processes may read it. On some cards that would hang the card.
    fn user_clock(&self, hca: &Hca) -> Option<Location> {
        hca.firmware
            .clock
            .filter(|_| hca.limits.may_map_clock && self.clock_khz.load(Relaxed) != 0)
    }

    fn extended_reply(&self, hca: &Hca, data: Udata<'_>) -> Result {
        if data.input_len() > 0 {
            let request: abi::QueryDevice = data.read()?;
            if request.comp_mask != 0 || request.reserved != 0 {
                return Err(EINVAL);
            }
        }
        if data.output_len() == 0 {
            return Ok(());
        }
        data.reply::<abi::QueryDeviceResp>(|reply| {
            let clock = self
                .user_clock(hca)
                .map(|clock| clock.offset % PAGE_SIZE as u64);
            let has_clock = reply.optional(|r| &mut r.hca_core_clock_offset, clock.unwrap_or(0))
                && clock.is_some();
            reply.optional(|r| &mut r.max_inl_recv_sz, hca.limits.max_inline_receive);
            reply.optional(|r| &mut r.rss_caps, Default::default());
            reply.optional(|r| &mut r.tso_caps, Default::default());
            reply.mandatory(
                |r| &mut r.comp_mask,
                if has_clock {
                    abi::RESP_CORE_CLOCK_OFFSET
                } else {
                    0
                },
            )?;
            reply.response_length(|r| &mut r.response_length)
        })
    }
}

impl DeviceHal for ConnectX {
    fn provider(&self) -> (&'static CStr, Provider, u32) {
        (
            c"mlx4_%d",
            Provider::Mlx4,
            if self.cqe_stride == 32 {
                abi::VERSION_NO_DEV_CAPS
            } else {
                abi::VERSION
            },
        )
    }

    fn hca_type(&self, hca: &Hca, out: &mut dyn fmt::Write) -> fmt::Result {
        write!(out, "MT{}", hca.card.function.pci().device_id())
    }

    fn query_device(
        &self,
        hca: &Hca,
        attr: DeviceAttr,
        user: Option<Udata<'_>>,
    ) -> Result<DeviceAttr> {
        user.map_or(Ok(()), |data| self.extended_reply(hca, data))?;
        let (limits, clock_khz) = (&hca.limits, self.clock_khz.load(Relaxed));
        let type_2 = if limits.has_memory(bmme::WINDOW_TYPE_2B) {
            DeviceCaps::MEM_WINDOW_2B
        } else {
            DeviceCaps::MEM_WINDOW_2A
        };
        let segments = limits.log_max_lso != 0
            && limits.has(cap::BIG_LSO_HEADER)
            && attr.hw_ver != REVISION_A0;
        Ok(DeviceAttr {
            device_cap_flags: attr.device_cap_flags
                | DeviceCaps::XRC.when(limits.has(cap::XRC))
                | DeviceCaps::MEM_WINDOW.when(limits.has(cap::MEMORY_WINDOW))
                | type_2.when(limits.has_memory(bmme::WINDOW_TYPE_2))
                | DeviceCaps::MEM_MGT_EXTENSIONS.when(limits.has_memory(
                    bmme::LOCAL_INVALIDATE | bmme::REMOTE_INVALIDATE | bmme::FAST_REGISTER,
                )),
            kernel_cap_flags: KernelCaps::BLOCK_MULTICAST_LOOPBACK
                | KernelCaps::UD_TSO.when(segments)
                | KernelCaps::LOCAL_DMA_LKEY.when(limits.has_memory(bmme::RESERVED_LKEY)),
            vendor_part_id: hca.card.function.pci().device_id().into(),
            max_sge_rd: limits.max_sge.min(MAX_READ_SGE),
            max_ah: i32::MAX as u32,
            masked_atomic_cap: attr.atomic_cap,
            max_fast_reg_page_list_len: MAX_FAST_PAGES,
            timestamp_mask: if clock_khz == 0 { 0 } else { TIMESTAMP_MASK },
            hca_core_clock: clock_khz.into(),
            cq_caps: Moderation {
                count: u16::MAX,
                period: u16::MAX,
            },
            ..attr
        })
    }

    fn context_reply(&self, hca: &Hca, data: Udata<'_>) -> Result {
        let (qp_tab_size, bf_reg_size, bf_regs_per_page) = (
            hca.plan.qp.count,
            hca.limits.blueflame.size,
            hca.limits.blueflame.per_page,
        );
        if self.provider().2 == abi::VERSION_NO_DEV_CAPS {
            return data.reply(|reply| {
                reply.mandatory(
                    |r| r,
                    abi::ContextRespV3 {
                        qp_tab_size,
                        bf_reg_size,
                        bf_regs_per_page,
                    },
                )
            });
        }
        let (dev_caps, cqe_size) = (abi::DEV_CAP_LARGE_CQE, self.cqe_stride.try_into()?);
        data.reply(|reply| {
            reply.mandatory(
                |r| r,
                abi::ContextResp {
                    dev_caps,
                    qp_tab_size,
                    bf_reg_size,
                    bf_regs_per_page,
                    cqe_size,
                },
            )
        })
    }

    fn mmap(&self, hca: &Hca, uar: IoPage, index: usize) -> Result<IoPage> {
        match index {
            abi::MMAP_UAR => Ok(uar),
            abi::MMAP_BLUEFLAME if hca.limits.blueflame.size != 0 => {
                let offset = uar.offset + u64::from(hca.limits.uars.max) * PAGE_SIZE as u64;
                Ok(IoPage {
                    offset,
                    mode: MapMode::WriteCombining,
                    ..uar
                })
            }
            abi::MMAP_CLOCK => {
                let Location { bar, offset } = self.user_clock(hca).ok_or(EOPNOTSUPP)?;
                Ok(IoPage {
                    bar,
                    offset,
                    mode: MapMode::ReadOnly,
                })
            }
            _ => Err(EINVAL),
        }
    }

    /// The firmware then sends a trap. Old firmware lacks the command, and nothing else is lost.
    fn describe_node(&self, hca: &Hca, desc: &NodeDesc) {
        let _ = hca.card.try_run(&SetNode { desc });
    }

    fn counters(&self, hca: &Hca, scope: Scope) -> &'static [Counter] {
        counters::names(hca, scope)
    }

    fn read_counters(&self, hca: &Hca, scope: Scope, values: &mut [u64]) -> Result {
        counters::read(hca, scope, values)
    }
}

impl EventHal for ConnectX {
    fn eqe_stride(&self) -> usize {
        self.eqe_stride
    }

    fn completion_vectors(&self, hca: &Hca) -> u32 {
        kext::system::online_cpus().saturating_mul(hca.ports.len() as u32)
    }

    fn own_events(&self, hca: &Hca) -> u64 {
        let limits = &hca.limits;
        let bit = |kind: EventType, offered: bool| u64::from(offered) << kind.0;
        bit(EventType::FATAL_WARNING, true)
            | bit(EventType::RECOVERABLE_ERROR, limits.has_cable_events)
            | bit(
                EventType::PORT_MANAGEMENT,
                limits.has(cap::PORT_MANAGEMENT_EVENT),
            )
    }

    fn port_management(&self, hca: &Hca, eqe: &Eqe) {
        // A port that is left alone has no users to tell.
        let _ = super::management::dispatch(hca, eqe);
    }

    fn interrupt_name(&self, address: &CStr, vector: Option<u32>) -> Result<CString> {
        match vector {
            None => CString::try_from_fmt(fmt!("mlx4_core@pci:{}", address)),
            Some(0) => CString::try_from_fmt(fmt!("mlx4-async@pci:{}", address)),
            Some(vector) => CString::try_from_fmt(fmt!("mlx4-{}@{}", vector, address)),
        }
    }

    fn give_eq(
        &self,
        hca: &Hca,
        eqn: u32,
        log_size: u8,
        memory: &Mapping,
        vector: Option<u32>,
    ) -> Result<Loan<Hw2SwEq>> {
        let intr = vector.unwrap_or(0).try_into()?;
        let context = hw::EqContext {
            state: hw::EQ_ARMED,
            log_size,
            intr,
            ring: ring(memory.mtt()?)?,
            ..Default::default()
        };
        hca.card
            .lend(&Sw2HwEq { eqn, context }, Hw2SwEq::connectx(eqn))
    }

    fn update_eq(&self, _: &Hca, eqn: u32, consumer: u32, _size: u32, arm: bool) -> Result {
        let (uar, nth) = (
            eqn as usize / regs::CONNECTX_EQS_PER_UAR,
            eqn as usize % regs::CONNECTX_EQS_PER_UAR,
        );
        let offset = (uar << UAR_SHIFT)
            + regs::CONNECTX_EQ_DOORBELL
            + nth * regs::CONNECTX_EQ_DOORBELL_STRIDE;
        self.eq_doorbells.write32(
            offset,
            u32::from_be_bytes(
                ConnectxEqDoorbell {
                    arm,
                    consumer_index: consumer,
                }
                .encode(),
            ),
        )
    }

    fn acknowledge(&self, hca: &Hca) -> Result<Option<u32>> {
        lower_intx(hca, &self.clear_interrupt, 0).map(|()| None)
    }
}
