// SPDX-License-Identifier: GPL-2.0

//! Owns a function's stage and capabilities, and gives each command to the module that runs it.

use super::{
    call::{arguments, payload, reply_inline, reply_payload, Call, Stage, ARGUMENTS, MODIFIER},
    counters, cq, eq, mkey, multicast,
    objects::{self, Objects},
    pages::Pages,
    ports, qp, sq, srq,
};
use crate::{
    card::{
        commands::parse,
        function::Function,
        outcome::{check_reserved, require, unknown_command, Outcome},
        transport::Transport,
    },
    profile::Profile,
    stats::{self, Rule},
};
use prm::{
    mlx5::{
        self, AtomicCaps, CapabilityPage, CommandHeader, GeneralCaps, Issi, Opcode,
        CAPABILITY_PAGE_SIZE, INLINE_SIZE,
    },
    Layout,
};

/// The host's pages can be 64 KiB, which is where the UARs start.
pub const MAX_LOG_UAR_PAGE_SIZE: u16 = 4;

/// What the commands of an open function work on.
pub struct Parts<'a> {
    pub function: &'a mut Function,
    pub transport: &'a mut Transport,
    pub objects: &'a mut Objects,
}

type Handler = fn(Parts<'_>, &mut Call<'_>) -> Outcome;

/// For [`open_command`]: the command makes a key or a queue, for which firmware needs memory.
const NEEDS_MEMORY: u8 = 4;

/// What a command that needs an open function takes, and what runs it.
fn open_command(opcode: Opcode) -> Option<(u8, Handler)> {
    use Opcode as Op;
    Some(match opcode {
        Op::ALLOC_PD | Op::ALLOC_UAR | Op::ALLOC_XRCD | Op::ALLOC_TRANSPORT_DOMAIN => {
            (0, objects::alloc)
        }
        Op::DEALLOC_PD => (ARGUMENTS, objects::dealloc_pd),
        Op::DEALLOC_UAR => (ARGUMENTS, objects::dealloc_uar),
        Op::DEALLOC_XRCD => (ARGUMENTS, objects::dealloc_xrcd),
        Op::DEALLOC_TRANSPORT_DOMAIN => (ARGUMENTS, objects::dealloc_transport_domain),
        Op::CREATE_EQ => (0, eq::create),
        Op::QUERY_EQ => (ARGUMENTS, eq::query),
        Op::DESTROY_EQ => (ARGUMENTS, eq::destroy),
        Op::CREATE_MKEY => (ARGUMENTS | NEEDS_MEMORY, mkey::create),
        Op::QUERY_MKEY => (ARGUMENTS, mkey::query),
        Op::DESTROY_MKEY => (ARGUMENTS, mkey::destroy),
        Op::QUERY_SPECIAL_CONTEXTS => (0, mkey::query_special),
        Op::CREATE_CQ => (NEEDS_MEMORY, cq::create),
        Op::MODIFY_CQ => (MODIFIER | ARGUMENTS, cq::modify),
        Op::QUERY_CQ => (ARGUMENTS, cq::query),
        Op::DESTROY_CQ => (ARGUMENTS, cq::destroy),
        Op::CREATE_QP => (NEEDS_MEMORY, qp::create),
        Op::RST2INIT_QP => (ARGUMENTS, qp::reset_to_init),
        Op::INIT2INIT_QP
        | Op::INIT2RTR_QP
        | Op::RTR2RTS_QP
        | Op::RTS2RTS_QP
        | Op::SQERR2RTS_QP
        | Op::SQD2RTS_QP => (ARGUMENTS, qp::modify),
        Op::TO_ERR_QP => (ARGUMENTS, qp::to_error),
        Op::TO_RST_QP => (ARGUMENTS, qp::to_reset),
        Op::QUERY_QP => (ARGUMENTS, qp::query),
        Op::DESTROY_QP => (ARGUMENTS, qp::destroy),
        Op::ATTACH_TO_MCG => (ARGUMENTS, multicast::attach),
        Op::DETACH_FROM_MCG => (ARGUMENTS, multicast::detach),
        Op::CREATE_RMP => (NEEDS_MEMORY, srq::create_rmp),
        Op::MODIFY_RMP => (ARGUMENTS, srq::modify_rmp),
        Op::QUERY_RMP => (ARGUMENTS, srq::query_rmp),
        Op::CREATE_XRC_SRQ => (NEEDS_MEMORY, srq::create_xrc),
        Op::ARM_XRC_SRQ => (MODIFIER | ARGUMENTS, srq::arm_xrc),
        Op::QUERY_XRC_SRQ => (ARGUMENTS, srq::query_xrc),
        Op::DESTROY_RMP | Op::DESTROY_XRC_SRQ => (ARGUMENTS, srq::destroy),
        Op::CREATE_TIS => (0, sq::create_tis),
        Op::MODIFY_TIS => (ARGUMENTS, sq::modify_tis),
        Op::DESTROY_TIS => (ARGUMENTS, sq::destroy_tis),
        Op::CREATE_SQ => (NEEDS_MEMORY, sq::create),
        Op::MODIFY_SQ => (ARGUMENTS, sq::modify),
        Op::QUERY_SQ => (ARGUMENTS, sq::query),
        Op::DESTROY_SQ => (ARGUMENTS, sq::destroy),
        Op::CREATE_RQ => (0, sq::create_rq),
        Op::MAD_IFC => (MODIFIER | ARGUMENTS, ports::mad_ifc),
        Op::QUERY_VPORT_STATE => (0, ports::query_vport_state),
        Op::QUERY_NIC_VPORT_CONTEXT => (0, ports::query_nic_vport),
        Op::QUERY_HCA_VPORT_CONTEXT => (ARGUMENTS, ports::query_hca_vport),
        Op::MODIFY_HCA_VPORT_CONTEXT => (ARGUMENTS, ports::modify_hca_vport),
        Op::QUERY_HCA_VPORT_GID => (ARGUMENTS, ports::query_gid),
        Op::QUERY_HCA_VPORT_PKEY => (ARGUMENTS, ports::query_pkey),
        Op::QUERY_VPORT_COUNTER => (ARGUMENTS, counters::query_vport),
        Op::ALLOC_Q_COUNTER => (0, counters::alloc_set),
        Op::QUERY_Q_COUNTER => (0, counters::query_set),
        Op::DEALLOC_Q_COUNTER => (ARGUMENTS, counters::dealloc_set),
        _ => return None,
    })
}

/// The firmware of an mlx5 function.
#[derive(Default)]
pub struct Firmware {
    stage: Stage,
    issi: u16,
    pages: Pages,
    /// What SET_HCA_CAP has put in place of the profile's.
    caps: Option<GeneralCaps>,
    atomic_caps: Option<AtomicCaps>,
    objects: Objects,
}

/// Drops the keys and the queues, and with QP0 the link.
pub fn forget_objects(function: &mut Function, transport: &mut Transport) {
    transport.clear();
    transport.node.disable_ports();
    function.tables.mkeys = Default::default();
}

impl Firmware {
    pub fn mapped_bytes(&self) -> u64 {
        self.pages.bytes()
    }

    /// The transport's objects, and those that only this firmware knows of.
    pub fn objects(&self, function: &Function, transport: &Transport) -> stats::Objects {
        let (common, own) = (transport.objects(function), &self.objects);
        stats::Objects {
            // The transport has only those that are not in Reset.
            qp: common.qp.max(own.qps.len() + own.sqs.len()),
            pd: own.pds.len(),
            uar: own.uars.len(),
            counter_set: transport.errors.sets.len(),
            xrcd: own.xrcds.len(),
            transport_domain: own.transport_domains.len(),
            tis: own.tises.len(),
            ..common
        }
    }

    /// The general capabilities that are in force.
    fn caps(&self, profile: &Profile) -> GeneralCaps {
        self.caps.unwrap_or(profile.mlx5.hca_cap)
    }

    /// Log2 of the bytes from one UAR to the next.
    pub fn uar_shift(&self, profile: &Profile) -> u32 {
        objects::uar_shift(&self.caps(profile))
    }

    pub fn checksum(&self, profile: &Profile) -> u8 {
        self.caps(profile).command_checksum
    }

    /// The keys and queues that firmware needs memory for.
    fn load(&self, function: &Function, transport: &Transport) -> usize {
        let queues = self.objects.qps.len() + self.objects.sqs.len();
        queues
            + transport.cqs.queues.len()
            + transport.srqs.queues.len()
            + function.tables.mkeys.keys.len()
    }

    /// Asks for pages, or offers some back, if the objects call for it.
    pub fn balance_pages(&mut self, function: &mut Function, transport: &mut Transport) {
        let load = self.load(function, transport);
        self.pages.balance(function, &mut transport.events, load);
    }

    /// Runs a command, and fills in all of `reply` but its header.
    pub fn execute(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        input: &[u8],
        reply: &mut [u8],
    ) -> Outcome {
        use Stage::{Disabled, Enabled, Open};
        let CommandHeader { opcode, modifier } = CommandHeader::decode(input);
        let mut call = Call {
            caps: self.caps(&function.profile),
            stage: self.stage,
            modifier,
            input,
            reply,
        };
        match opcode {
            Opcode::NOP => call.admit(Enabled..=Open, 0).map(drop),
            Opcode::ENABLE_HCA => self.enable_hca(call.admit(Disabled..=Disabled, 0)?),
            Opcode::DISABLE_HCA => self.disable_hca(call.admit(Enabled..=Enabled, 0)?),
            Opcode::QUERY_ISSI => self.query_issi(function, call.admit(Enabled..=Open, 0)?),
            Opcode::SET_ISSI => self.set_issi(function, call.admit(Enabled..=Enabled, ARGUMENTS)?),
            Opcode::QUERY_PAGES => self
                .pages
                .query(function, call.admit(Enabled..=Open, MODIFIER)?),
            Opcode::MANAGE_PAGES => {
                let load = self.load(function, transport);
                self.pages.manage(
                    function,
                    load,
                    call.admit(Enabled..=Open, MODIFIER | ARGUMENTS)?,
                )
            }
            Opcode::QUERY_HCA_CAP => {
                self.query_hca_cap(function, call.admit(Enabled..=Open, MODIFIER)?)
            }
            Opcode::SET_HCA_CAP => {
                self.set_hca_cap(function, call.admit(Enabled..=Enabled, MODIFIER)?)
            }
            Opcode::INIT_HCA => {
                self.open_function(&function.profile, call.admit(Enabled..=Enabled, 0)?)
            }
            Opcode::TEARDOWN_HCA => {
                self.teardown_hca(function, transport, call.admit(Open..=Open, 0)?)
            }
            Opcode::QUERY_ADAPTER => reply_payload(
                &function.monitor,
                call.admit(Enabled..=Open, 0)?,
                function.profile.mlx5.adapter,
            ),
            Opcode::ACCESS_REG => {
                call.admit(Enabled..=Open, MODIFIER | ARGUMENTS)?;
                self.pages.require(&function.profile, false)?;
                ports::access_register(function, &mut transport.node, &mut call)
            }
            _ => {
                let (takes, handler) = open_command(opcode).ok_or_else(unknown_command)?;
                call.admit(Open..=Open, takes)?;
                if takes & NEEDS_MEMORY != 0 {
                    self.pages.find_memory(function)?;
                }
                let objects = &mut self.objects;
                handler(
                    Parts {
                        function,
                        transport,
                        objects,
                    },
                    &mut call,
                )
            }
        }
    }

    fn enable_hca(&mut self, _: &mut Call<'_>) -> Outcome {
        self.stage = Stage::Enabled;
        Ok(())
    }

    fn disable_hca(&mut self, _: &mut Call<'_>) -> Outcome {
        let held = self.pages.count();
        require!(
            held == 0,
            Leak,
            BAD_SYS_STATE,
            "firmware still has {held} pages"
        );
        *self = Firmware::default();
        Ok(())
    }

    fn query_issi(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let current = self.issi;
        reply_inline(&function.monitor, call, Issi { current })?;
        reply_payload(&function.monitor, call, function.profile.mlx5.issi)
    }

    fn set_issi(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let Issi { current } = arguments(function, call)?;
        let steps = function.profile.mlx5.issi.steps;
        require!(
            steps
                .checked_shr(current.into())
                .is_some_and(|steps| steps & 1 != 0),
            Parameter,
            BAD_PARAM,
            "firmware has no step {current}"
        );
        self.issi = current;
        Ok(())
    }

    fn query_hca_cap(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.pages.require(&function.profile, false)?;
        call.put(INLINE_SIZE, &[0; CAPABILITY_PAGE_SIZE])?;
        let (profile, page) = (&function.profile.mlx5, CapabilityPage(call.modifier >> 1));
        match page {
            CapabilityPage::GENERAL if call.modifier == page.current() => {
                reply_payload(&function.monitor, call, self.caps(&function.profile))
            }
            CapabilityPage::GENERAL => reply_payload(&function.monitor, call, profile.hca_cap),
            CapabilityPage::ETHERNET if profile.hca_cap.ethernet_offloads => {
                reply_payload(&function.monitor, call, profile.ethernet_cap)
            }
            CapabilityPage::ATOMIC if profile.hca_cap.atomic => {
                let set = self.atomic_caps.filter(|_| call.modifier == page.current());
                reply_payload(&function.monitor, call, set.unwrap_or(profile.atomic_cap))
            }
            // It offers no kind of table.
            CapabilityPage::FLOW_TABLE if profile.hca_cap.nic_flow_table => Ok(()),
            _ => Err(unknown_command()),
        }
    }

    fn set_hca_cap(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.pages.require(&function.profile, false)?;
        let (page, profile) = (call.payload(CAPABILITY_PAGE_SIZE)?, &function.profile.mlx5);
        if call.modifier == CapabilityPage::ATOMIC.maximum() && profile.hca_cap.atomic {
            return self.set_atomic_caps(function, call);
        } else if call.modifier != CapabilityPage::GENERAL.maximum() {
            return Err(unknown_command());
        }
        let (new, most): (GeneralCaps, _) = (parse(function, page)?, profile.hca_cap);
        let allowed = GeneralCaps {
            log_max_qps: new.log_max_qps.min(most.log_max_qps),
            pkey_table_size: new.pkey_table_size.min(most.pkey_table_size),
            command_checksum: new.command_checksum,
            log_uar_page_size: new.log_uar_page_size,
            uar_4k: new.uar_4k && most.uar_4k,
            uars_per_page: self.caps(&function.profile).uars_per_page,
            cache_line_128: new.cache_line_128 && most.cache_line_128,
            ..most
        };
        require!(
            new == allowed,
            Parameter,
            BAD_PARAM,
            "a limit is passed, or a fixed value changed"
        );
        require!(
            new.log_uar_page_size <= MAX_LOG_UAR_PAGE_SIZE,
            Parameter,
            BAD_PARAM,
            "the model has pages of UARs up to 64 KiB"
        );
        let uars_per_page = match new.uar_4k {
            true => most.uars_per_page << new.log_uar_page_size,
            false => most.uars_per_page,
        };
        self.caps = Some(GeneralCaps {
            uars_per_page,
            ..new
        });
        Ok(())
    }

    /// Only the byte order of results can be set.
    fn set_atomic_caps(&mut self, function: &Function, call: &Call<'_>) -> Outcome {
        let AtomicCaps {
            requester_endianness,
            ..
        } = payload(function, call)?;
        let most = function.profile.mlx5.atomic_cap;
        require!(
            requester_endianness <= u8::from(most.host_endianness),
            Parameter,
            BAD_PARAM,
            "atomics have no byte order {requester_endianness}"
        );
        self.atomic_caps = Some(AtomicCaps {
            requester_endianness,
            ..most
        });
        Ok(())
    }

    fn open_function(&mut self, profile: &Profile, call: &mut Call<'_>) -> Outcome {
        const PAYLOAD: usize = mlx5::INIT_HCA_LENGTH - INLINE_SIZE;
        check_reserved(call.payload(PAYLOAD)?, &[0; PAYLOAD])?;
        self.pages.require(profile, true)?;
        require!(
            self.issi == mlx5::ISSI,
            Order,
            BAD_SYS_STATE,
            "the interface is at step {}",
            self.issi
        );
        let atomics = self.atomic_caps.unwrap_or(profile.mlx5.atomic_cap);
        self.objects.big_endian_results =
            atomics.requester_endianness != mlx5::ATOMIC_HOST_ENDIANNESS;
        self.stage = Stage::Open;
        Ok(())
    }

    fn teardown_hca(
        &mut self,
        function: &mut Function,
        transport: &mut Transport,
        _: &mut Call<'_>,
    ) -> Outcome {
        let left = self.objects(function, transport);
        if left != Default::default() {
            function.monitor.blame(
                Rule::Leak,
                "TEARDOWN_HCA",
                format!("the card still owns {left:?}"),
            );
        }
        forget_objects(function, transport);
        self.pages.forget_request();
        self.objects = Default::default();
        self.stage = Stage::Enabled;
        Ok(())
    }
}
