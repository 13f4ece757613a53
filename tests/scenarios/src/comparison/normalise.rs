// SPDX-License-Identifier: GPL-2.0

//! Takes out of a record what two correct drivers may choose differently.
//!
//! - An address becomes 1, unless it is 0. One in a work request keeps its offset in its page.
//! - A key becomes 1, unless it is 0 or the one that ends a list.
//! - A CQ's or SRQ's number in a context becomes its place among those that the step has made.
//! - An EQ's number becomes its job: asynchronous events, commands alone, or completions.
//! - Other objects' numbers and the sizes that a driver chooses become 0. So do counters, unless the
//!   step fixes their values.
//!
//! All other bits stay, whether or not a layout names them.

pub mod ethernet;
pub mod mlx5;

use prm::{
    checked::Format,
    cmd::{self, Control, Hcr, MadSource, MapEntry, Mgm, MgmMember, Opcode, WriteMtt},
    connectx,
    event::EventType,
    infinihost,
    layout::Place,
    mad::{MadHeader, MAD_SIZE},
    qp::{AddressVector, CommonContext, Service, QP_CONTEXT_OFFSET},
    regs,
    wqe::{self, DataSegment, DatagramSegment, InlineSegment, RemoteSegment},
    Layout,
};
use std::collections::BTreeMap;

const PAGE_MASK: u64 = (1 << cmd::ICM_PAGE_SHIFT) - 1;
/// The C drivers map blocks of any size up to 256 KiB, as they get them.
const LOG_MAX_BLOCK_PAGES: u64 = 6;
/// WQEs are counted in these bytes.
const UNIT: usize = 16;

fn place<L: Layout>(name: &str) -> Place {
    let field = L::FIELDS.iter().find(|field| field.name == name);
    field
        .unwrap_or_else(|| panic!("{} has no {name}", std::any::type_name::<L>()))
        .place
}

/// Applies `rule` to each of the fields `names` of the `L` at the start of `bytes`.
fn apply<L: Layout>(bytes: &mut [u8], names: &str, rule: impl Fn(u64) -> u64) {
    for place in names.split(' ').map(place::<L>) {
        place.set(bytes, rule(place.get(bytes)));
    }
}

/// The bytes from the nested structure `name` on.
fn inside<'a, L: Layout>(bytes: &'a mut [u8], name: &str) -> &'a mut [u8] {
    &mut bytes[place::<L>(name).offset()..]
}

fn any(_: u64) -> u64 {
    0
}

fn address(value: u64) -> u64 {
    (value != 0).into()
}

fn in_page(value: u64) -> u64 {
    value & PAGE_MASK
}

fn key(value: u64) -> u64 {
    match value == u64::from(wqe::INVALID_LKEY) {
        true => value,
        false => address(value),
    }
}

pub fn mtt_entry(bytes: &mut [u8]) {
    apply::<WriteMtt>(bytes, "address", in_page);
}

pub struct Normaliser {
    pub format: Format,
    /// The numbers of the CQs and SRQs that the step has made.
    cqs: Vec<u64>,
    srqs: Vec<u64>,
    /// The events that MAP_EQ has given each EQ since INIT_HCA.
    events: BTreeMap<u64, u64>,
    /// The step waits for each completion, so all but a CQ's consumer record have fixed counters.
    keeps_counters: bool,
}

fn serial(made: &[u64]) -> impl Fn(u64) -> u64 + '_ {
    |number| {
        made.iter()
            .rposition(|&made| made == number)
            .map_or(0, |place| place as u64 + 1)
    }
}

impl Normaliser {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            cqs: Vec::new(),
            srqs: Vec::new(),
            events: BTreeMap::new(),
            keeps_counters: false,
        }
    }

    pub fn start_step(&mut self, keeps_counters: bool) {
        (self.cqs, self.srqs, self.keeps_counters) = (Vec::new(), Vec::new(), keeps_counters);
    }

    fn eq_job(&self, eqn: u64) -> u64 {
        match self.events.get(&eqn) {
            None => 1,
            Some(&events) if events == 1 << EventType::COMMAND.0 => 2,
            Some(_) => 3,
        }
    }

    pub fn counter(&self, value: u64) -> u64 {
        value * u64::from(self.keeps_counters)
    }

    pub fn command(&mut self, bytes: &mut [u8], has_mailbox: bool) -> Opcode {
        let Hcr {
            in_param,
            in_modifier,
            control:
                Control {
                    opcode,
                    op_modifier,
                    ..
                },
            ..
        } = Layout::decode(bytes);
        match opcode {
            Opcode::SW2HW_CQ => self.cqs.push(in_modifier.into()),
            Opcode::SW2HW_SRQ => self.srqs.push(in_modifier.into()),
            Opcode::INIT_HCA => self.events.clear(),
            _ => {}
        }
        let name = opcode.to_string();
        let numbered = [
            "_QP", "_CQ", "_SRQ", "_EQ", "_MPT", "_MGM", "_MTT", "MAP_FA", "MAP_ICM",
        ];
        if opcode == Opcode::CONF_SPECIAL_QP {
            apply::<Hcr>(bytes, "in_modifier", address);
        } else if opcode == Opcode::MAP_EQ {
            let eqn = (in_modifier & !cmd::MAP_EQ_UNMAP).into();
            apply::<Hcr>(bytes, "in_modifier", |modifier| {
                (modifier ^ eqn) | self.eq_job(eqn)
            });
            self.events.entry(eqn).or_insert(in_param);
        } else if (opcode, op_modifier) == (Opcode::WRITE_MGM, connectx::WRITE_MCG_DEFAULT) {
            // Its modifier names a port's list, and no entry.
        } else if numbered.iter().any(|part| name.contains(part)) {
            // The top bits are flags.
            apply::<Hcr>(bytes, "in_modifier", |modifier| modifier & 0xff00_0000);
        } else if opcode == Opcode::MAD_IFC {
            // Above the port is the sender's LID.
            apply::<Hcr>(bytes, "in_modifier", |modifier| {
                (address(modifier >> 16) << 16) | (modifier & 0xffff)
            });
        }
        if has_mailbox || [Opcode::UNMAP_ICM, Opcode::SET_ICM_SIZE].contains(&opcode) {
            apply::<Hcr>(bytes, "in_param", any);
        }
        apply::<Hcr>(bytes, "out_param", address);
        apply::<Hcr>(bytes, "token", |token| {
            if token == u64::from(cmd::POLL_TOKEN) {
                token
            } else {
                0
            }
        });
        // The model checks that it alternates.
        apply::<Control>(inside::<Hcr>(bytes, "control"), "toggle", any);
        opcode
    }

    /// A mailbox that holds a list gives a record for each entry.
    pub fn mailbox(&self, opcode: Opcode, mut mailbox: Vec<u8>) -> Vec<Vec<u8>> {
        let bytes = &mut mailbox[..];
        match opcode {
            Opcode::MAP_FA | Opcode::MAP_ICM_AUX | Opcode::MAP_ICM => {
                for entry in bytes.chunks_mut(MapEntry::SIZE) {
                    apply::<MapEntry>(entry, "icm_address", in_page);
                    apply::<MapEntry>(entry, "page", any);
                    apply::<MapEntry>(entry, "log_pages", |log| log.max(LOG_MAX_BLOCK_PAGES));
                }
                return bytes.chunks(MapEntry::SIZE).map(Vec::from).collect();
            }
            Opcode::WRITE_MTT => {
                apply::<WriteMtt>(bytes, "address", any);
                let (header, entries) = bytes.split_at_mut(WriteMtt::SIZE);
                entries.chunks_mut(8).for_each(mtt_entry);
                return entries
                    .chunks(8)
                    .map(|entry| [header, entry].concat())
                    .collect();
            }
            Opcode::MAD_IFC => {
                mad(bytes);
                apply::<MadSource>(&mut bytes[MAD_SIZE..], "remote_lid", address);
            }
            Opcode::WRITE_MGM => {
                apply::<Mgm>(bytes, "next_index", address);
                for member in bytes[Mgm::SIZE..].chunks_mut(MgmMember::SIZE) {
                    apply::<MgmMember>(member, "qpn", address);
                }
            }
            _ if self.format == Format::ConnectX => self.connectx_context(opcode, bytes),
            _ => self.infinihost_context(opcode, bytes),
        }
        vec![mailbox]
    }

    fn connectx_context(&self, opcode: Opcode, bytes: &mut [u8]) {
        use connectx::{CqContext, EqContext, Mpt, QpContext, Ring, SrqContext};
        // Both drivers take the largest page that the memory allows.
        let ring = |bytes: &mut [u8]| {
            apply::<Ring>(bytes, "mtt_address", address);
            apply::<Ring>(bytes, "log_page_size", any);
        };
        match opcode {
            Opcode::SW2HW_MPT => {
                apply::<Mpt>(bytes, "key pd", any);
                apply::<Mpt>(bytes, "mtt_address log_page_size", address);
                apply::<Mpt>(bytes, "start", in_page);
            }
            Opcode::SW2HW_EQ => {
                apply::<EqContext>(bytes, "log_size", any);
                ring(inside::<EqContext>(bytes, "ring"));
            }
            Opcode::SW2HW_CQ | Opcode::RESIZE_CQ => {
                apply::<CqContext>(bytes, "uar record", address);
                apply::<CqContext>(bytes, "eqn", |eqn| self.eq_job(eqn));
                ring(inside::<CqContext>(bytes, "ring"));
            }
            Opcode::SW2HW_SRQ => {
                apply::<SrqContext>(bytes, "srqn pd xrcd record", address);
                apply::<SrqContext>(bytes, "cqn", serial(&self.cqs));
                ring(inside::<SrqContext>(bytes, "ring"));
            }
            _ if opcode.to_string().ends_with("_QP") => {
                let is_ring = ethernet::ring_role(bytes).is_some();
                let bytes = &mut bytes[QP_CONTEXT_OFFSET..];
                ethernet::qp_context(bytes);
                // All other sizes are a provider's or a client's choice, and so the same.
                match CommonContext::decode(bytes).service {
                    Service::MLX if !is_ring => apply::<QpContext>(bytes, "log_rq_stride", any),
                    Service::XRC => apply::<QpContext>(bytes, "log_sq_size log_sq_stride", any),
                    _ => {}
                }
                apply::<QpContext>(bytes, "pd xrcd record", address);
                self.common_qp_context(bytes);
                ring(inside::<QpContext>(bytes, "ring"));
            }
            _ => {}
        }
    }

    fn common_qp_context(&self, bytes: &mut [u8]) {
        apply::<CommonContext>(bytes, "uar qpn remote_qpn", address);
        apply::<CommonContext>(bytes, "send_cqn receive_cqn", serial(&self.cqs));
        apply::<CommonContext>(bytes, "srqn", serial(&self.srqs));
    }

    fn infinihost_context(&self, opcode: Opcode, bytes: &mut [u8]) {
        use infinihost::{
            CqContext, EqContext, MemfreeSrqContext, Mpt, QpContext, TavorSrqContext,
        };
        match opcode {
            Opcode::INIT_HCA => {
                let tables = "qpc_base eec_base srqc_base cqc_base eqpc_base eeec_base eqc_base \
                    rdb_base mc_base mpt_base mtt_base uar_scratch_base uarc_base";
                apply::<infinihost::InitHca>(bytes, tables, address);
            }
            Opcode::SW2HW_MPT => {
                let mpt = Mpt::decode(bytes);
                // This is how a queue is registered.
                if mpt.start == 0 && !mpt.physical {
                    apply::<Mpt>(bytes, "length", address);
                }
                apply::<Mpt>(bytes, "key pd", any);
                apply::<Mpt>(bytes, "mtt_address", address);
                apply::<Mpt>(bytes, "start", in_page);
            }
            Opcode::SW2HW_EQ => {
                apply::<EqContext>(bytes, "log_size", any);
                apply::<EqContext>(bytes, "uar tavor_pd memfree_pd lkey", address);
            }
            Opcode::SW2HW_CQ | Opcode::RESIZE_CQ => {
                apply::<CqContext>(bytes, "uar pd lkey cqn", address);
                apply::<CqContext>(bytes, "error_eqn eqn", |eqn| self.eq_job(eqn));
                apply::<CqContext>(bytes, "ci_record arm_record", any);
            }
            Opcode::SW2HW_SRQ if self.format == Format::Tavor => {
                apply::<TavorSrqContext>(bytes, "pd lkey uar", address);
            }
            Opcode::SW2HW_SRQ => {
                apply::<MemfreeSrqContext>(bytes, "srqn lkey record uar pd", address);
            }
            _ if opcode.to_string().ends_with("_QP") => {
                let bytes = &mut bytes[QP_CONTEXT_OFFSET..];
                let numbers = "pd wqe_lkey rdb_address send_record receive_record";
                apply::<QpContext>(bytes, numbers, address);
                self.common_qp_context(bytes);
            }
            _ => {}
        }
    }

    /// A write to BAR 0.
    pub fn register(&self, offset: usize, bytes: &mut [u8]) {
        // A command's words are compared with the command.
        let in_hcr = (cmd::HCR_BASE..cmd::HCR_BASE + Hcr::SIZE).contains(&offset);
        let is_consumer_index =
            self.format == Format::MemFree && offset % regs::MEMFREE_EQ_CI_STRIDE == 0;
        if in_hcr || is_consumer_index {
            bytes.fill(0);
        } else if self.format == Format::MemFree || offset == regs::TAVOR_ECR_CLEAR {
            // These have a bit for each EQ.
            let any_eq = u32::from(bytes.iter().any(|&byte| byte != 0));
            bytes.copy_from_slice(&any_eq.to_be_bytes());
        }
    }

    /// A write to BAR 2. `offset` becomes that in its UAR, and of the first EQ's doorbell there.
    pub fn doorbell(&self, offset: &mut usize, bytes: &mut [u8]) {
        use regs::*;
        *offset &= PAGE_MASK as usize;
        match (self.format, *offset) {
            // Part of a command.
            (Format::MemFree, _) if bytes.len() == 4 => bytes.fill(0),
            (_, CQ_DOORBELL) => {
                apply::<CqDoorbell>(bytes, "cqn", any);
                apply::<CqDoorbell>(bytes, "param", |param| self.counter(param));
            }
            (Format::Tavor, SEND_DOORBELL) => apply::<TavorSendDoorbell>(bytes, "qpn", any),
            (Format::MemFree, SEND_DOORBELL) => apply::<MemfreeSendDoorbell>(bytes, "qpn", any),
            (Format::Tavor, RECEIVE_DOORBELL) => {
                apply::<TavorReceiveDoorbell>(bytes, "number", any)
            }
            (Format::Tavor, TAVOR_EQ_DOORBELL) => apply::<TavorEqDoorbell>(bytes, "eqn param", any),
            (Format::ConnectX, CONNECTX_SEND_DOORBELL) => {
                apply::<ConnectxSendDoorbell>(bytes, "qpn", any)
            }
            (Format::ConnectX, CONNECTX_EQ_DOORBELL..) => {
                *offset = CONNECTX_EQ_DOORBELL + *offset % CONNECTX_EQ_DOORBELL_STRIDE;
                apply::<ConnectxEqDoorbell>(bytes, "consumer_index", any);
            }
            _ => {}
        }
    }

    pub fn queue_record(&self, class: &str, name: &str, bytes: &mut [u8]) {
        let connectx = self.format == Format::ConnectX;
        match class {
            "send" => self.send(name, bytes),
            "receive" if name == "ETH" => ethernet::buffers(bytes),
            "receive" if connectx && name == "RQ" => data_segments(bytes),
            "receive" => data_segments(&mut bytes[UNIT..]),
            "av" => apply::<AddressVector>(bytes, "pd", address),
            "mtt" => mtt_entry(bytes),
            "record" if !connectx => {
                let is_fixed = u64::from(name != "CQ_SET_CI");
                apply::<infinihost::DoorbellRecord>(bytes, "number", any);
                apply::<infinihost::DoorbellRecord>(bytes, "counter", |count| {
                    is_fixed * self.counter(count)
                });
            }
            "record" if name == "CQ" => {
                apply::<connectx::CqRecord>(bytes, "consumer_index", any);
                apply::<connectx::CqRecord>(bytes, "arm_index", |index| self.counter(index));
            }
            "record" => {
                apply::<connectx::ReceiveRecord>(bytes, "counter", |count| self.counter(count))
            }
            _ => {}
        }
    }

    /// `name` is the WQE's service type and opcode.
    fn send(&self, name: &str, bytes: &mut [u8]) {
        use connectx::{ControlSegment, FastRegisterSegment, InvalidateSegment, LsoSegment};
        let (service, opcode) = name.split_once('/').unwrap_or_default();
        if opcode == "SEND_INVALIDATE" {
            apply::<ControlSegment>(bytes, "immediate", key);
        }
        let mut bytes = &mut bytes[UNIT..];
        if service == "ETH" {
            return ethernet::send(opcode, bytes);
        }
        if service == "UD" {
            if self.format == Format::Tavor {
                apply::<infinihost::TavorDatagramSegment>(bytes, "lkey", key);
                apply::<infinihost::TavorDatagramSegment>(bytes, "av_address qpn", address);
            } else {
                apply::<AddressVector>(bytes, "pd", address);
                apply::<DatagramSegment>(bytes, "qpn", address);
            }
            bytes = &mut bytes[DatagramSegment::SIZE..];
        }
        if service == "MLX" && self.format != Format::ConnectX {
            // The first entry names the headers, which the driver keeps where it likes.
            apply::<DataSegment>(bytes, "address", any);
        }
        let before_data = match opcode {
            "SEND" | "SEND_IMM" | "SEND_INVALIDATE" => 0,
            "LSO" => (LsoSegment::SIZE + usize::from(LsoSegment::decode(bytes).header_size))
                .next_multiple_of(UNIT),
            "FAST_REGISTER" => {
                apply::<FastRegisterSegment>(bytes, "key", key);
                apply::<FastRegisterSegment>(bytes, "page_list", address);
                apply::<FastRegisterSegment>(bytes, "start", in_page);
                FastRegisterSegment::SIZE
            }
            "LOCAL_INVALIDATE" => {
                apply::<InvalidateSegment>(bytes, "key", key);
                InvalidateSegment::SIZE
            }
            _ => {
                apply::<RemoteSegment>(bytes, "address", in_page);
                apply::<RemoteSegment>(bytes, "rkey", key);
                let operands = match opcode {
                    "MASKED_COMPARE_SWAP" => 2,
                    _ => usize::from(!opcode.starts_with("RDMA")),
                };
                RemoteSegment::SIZE + operands * wqe::AtomicSegment::SIZE
            }
        };
        data_segments(bytes.get_mut(before_data..).unwrap_or_default());
    }
}

fn data_segments(bytes: &mut [u8]) {
    let mut at = 0;
    while let Some(segment) = bytes.get_mut(at..at + DataSegment::SIZE) {
        let inline = InlineSegment::decode(segment);
        if inline.inline {
            at += (InlineSegment::SIZE + usize::from(inline.byte_count)).next_multiple_of(UNIT);
        } else {
            apply::<DataSegment>(segment, "lkey", key);
            apply::<DataSegment>(segment, "address", in_page);
            at += DataSegment::SIZE;
        }
    }
}

/// A driver's own queries have no transaction id. Any other MAD is its sender's work.
fn mad(bytes: &mut [u8]) {
    if MadHeader::decode(bytes).transaction != 0 {
        bytes[..MAD_SIZE].fill(0);
    }
}
