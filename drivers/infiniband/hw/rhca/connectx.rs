// SPDX-License-Identifier: GPL-2.0

//! ConnectX, ConnectX-2 and ConnectX-3, as a physical function with InfiniBand ports.

mod counters;
mod device;
mod management;
mod objects;
mod port;
mod qp;
mod queues;

use crate::{
    board::UAR_BAR,
    card::Card,
    cmd::{
        commands::{
            CloseHca, ConfigMadDemux, InitHca, ModStatCfg, QueryDevCap, QueryHca, QueryMadDemux,
            QueryPort, RunFw, UnmapFa,
        },
        Loan,
    },
    hca::{query_fw, Family, Started},
    health::ErrorBuffer,
    icm::Area,
    mtt::Mtt,
    params,
};
use kernel::{
    page::{PAGE_SHIFT, PAGE_SIZE},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};
use kext::io::Registers;
use prm::{
    checked::{Firmware, Limits, Memory, PortLimits, Unusable},
    cmd::{cap, Opcode},
    connectx::{self as hw, bmme},
    profile::Plan,
    regs, Layout,
};

/// The card's UARs have this size, whatever the host's pages have.
const UAR_SHIFT: usize = 12;

struct ConnectX {
    /// The clock's rate in kHz; 0 if there is none.
    clock_khz: Atomic<u32>,
    eqe_stride: usize,
    cqe_stride: usize,
    /// The first UARs, which hold the doorbells of the event queues.
    eq_doorbells: Registers,
    clear_interrupt: Registers,
    _firmware: Area<UnmapFa>,
}

/// How contexts name a queue's pages.
fn ring(mtt: &Mtt) -> Result<hw::Ring> {
    Ok(hw::Ring {
        log_page_size: mtt
            .run()
            .page_shift
            .checked_sub(12)
            .ok_or(EINVAL)?
            .try_into()?,
        mtt_address: mtt.offset(),
    })
}

/// The ports up to the first that cannot run InfiniBand. Users' address vectors go straight to the
/// card, so a port cannot be shown under another number.
fn infiniband_ports(card: &Card, count: u8) -> Result<KVec<PortLimits>> {
    let mut ports = KVec::new();
    for port in 1..=count {
        let raw = card.run(&QueryPort { port })?;
        if raw.infiniband && raw.ethernet && raw.suggest_ethernet {
            card.info(format_args!(
                "port {port} runs InfiniBand, though the firmware suggests Ethernet, which needs mlx4_core"
            ));
        }
        match PortLimits::connectx(&raw).map_err(|error| card.refuse(error))? {
            Some(limits) => ports.push(limits, GFP_KERNEL)?,
            None if port == 1 => {
                return Err(card.refuse("port 1 is Ethernet only, which needs mlx4_core"))
            }
            None => card.info(format_args!(
                "port {port} is Ethernet only, and is left alone"
            )),
        }
    }
    Ok(ports)
}

/// Starts the firmware.
pub(crate) fn start(card: &Arc<Card>) -> Result<Started> {
    let raw = query_fw(card)?;
    let firmware =
        Firmware::connectx(&raw, card.bar_sizes()).map_err(|error| card.refuse(error))?;
    let area = Area::new(
        card,
        Opcode::MAP_FA,
        Unusable {
            field: "fw_pages",
            value: firmware.pages.into(),
        },
        UnmapFa {},
    )?;
    card.run(&RunFw {})?;
    let watched = ErrorBuffer::watch(card, &firmware)?;
    // Firmware that refuses to use 4 KiB pages may do so already.
    let _ = card.run(&ModStatCfg {
        config: hw::ModStatCfg {
            set_page_size: true,
            log_page_size: 0,
        },
    });

    let raw = card.run(&QueryDevCap {})?;
    let limits = Limits::connectx(&raw, card.function.bar(UAR_BAR).size, PAGE_SIZE as u64)
        .map_err(|error| card.refuse(error))?;
    let ports = infiniband_ports(card, limits.ports)?;

    let stride = |offered| {
        if limits.has(offered) && params::ENABLE_64B_CQE_EQE.get() != 0 {
            64
        } else {
            32
        }
    };
    let eq_uars = u64::from(limits.eqs.max).div_ceil(regs::CONNECTX_EQS_PER_UAR as u64);
    let clear = firmware.clear_interrupt;
    let family = ConnectX {
        clock_khz: Atomic::new(0),
        eqe_stride: stride(cap::EQE_64),
        cqe_stride: stride(cap::CQE_64),
        eq_doorbells: Registers::map(&card.function, UAR_BAR, 0, eq_uars << UAR_SHIFT)?,
        clear_interrupt: Registers::map(&card.function, clear.bar, clear.offset, 8)?,
        _firmware: area,
    };
    Ok(Started {
        firmware,
        limits,
        ports,
        memory: Memory {
            start: 0,
            size: limits.max_icm,
        },
        family: KBox::new(family, GFP_KERNEL)?,
        watched,
    })
}

impl ConnectX {
    /// Asks for the clock's rate, which can change when a port is opened.
    fn read_clock_rate(&self, card: &Card, limits: &Limits) {
        if limits.has_clock {
            self.clock_khz.store(
                card.run(&QueryHca {})
                    .map_or(0, |reply| Firmware::clock_khz(&reply)),
                Relaxed,
            );
        }
    }
}

impl Family for ConnectX {
    fn open(&self, card: &Arc<Card>, limits: &Limits, plan: &Plan) -> Result<Loan<CloseHca>> {
        let tables = hw::InitHca {
            version: hw::INIT_HCA_VERSION,
            // In units of 16 bytes.
            log_cache_line: (kext::system::cache_line_size() / 16)
                .checked_ilog2()
                .ok_or(EINVAL)?
                .try_into()?,
            cache_line_valid: true,
            ipoib_checksum: limits.has(cap::IPOIB_CSUM),
            big_endian: cfg!(target_endian = "big"),
            check_av_port: true,
            recoverable_error_event: limits.has_cable_events,
            qpc_base: plan.qp.base_256(),
            log_qps: plan.qp.log_count(),
            srqc_base: plan.srq.base_256(),
            log_srqs: plan.srq.log_count(),
            cqc_base: plan.cq.base_256(),
            log_cqs: plan.cq.log_count(),
            cqe_64: self.cqe_stride == 64,
            eqe_64: self.eqe_stride == 64,
            altc_base: plan.qp_alternate.base,
            auxc_base: plan.qp_extension.base,
            eqc_base: plan.eq.base_256(),
            log_eqs: plan.eq.log_count(),
            rdmarc_base: plan.responder.base_256(),
            log_rdmarc_per_qp: plan.rdb_per_qp.trailing_zeros().try_into()?,
            mc_base: plan.mcg.base,
            log_mc_entry_size: plan.mcg.entry_size.trailing_zeros().try_into()?,
            log_mc_hash_size: plan.mcg.log_count() - 1,
            log_mc_table_size: plan.mcg.log_count(),
            unicast_steering: limits.has(cap::UC_STEERING) && limits.has(cap::MC_STEERING),
            mpt_base: plan.mpt.base,
            windows: limits.has(cap::MEMORY_WINDOW) || limits.has_memory(bmme::WINDOW_TYPE_2),
            log_mpts: plan.mpt.log_count(),
            mtt_base: plan.mtt.base,
            cmpt_base: plan.cmpt.base,
            log_uars: self
                .uar_number(limits.uars.max)
                .trailing_zeros()
                .try_into()?,
            ..Default::default()
        };
        let loan = card.lend(&InitHca { tables }, CloseHca {})?;
        self.read_clock_rate(card, limits);
        Ok(loan)
    }

    fn delegate_smps(&self, card: &Card, limits: &Limits) -> Result<bool> {
        if !limits.has_mad_demux {
            return Ok(false);
        }
        let masks = card.run(&QueryMadDemux {})?.0;
        card.run(&ConfigMadDemux { masks: &masks })?;
        let is_secure_host = hw::MadDemux::decode(&masks).is_secure_host();
        if is_secure_host {
            card.info(format_args!(
                "secure host mode: the firmware answers the subnet manager itself"
            ));
        }
        Ok(is_secure_host)
    }

    fn uar_number(&self, page: u32) -> u32 {
        page << (PAGE_SHIFT - UAR_SHIFT)
    }
}
