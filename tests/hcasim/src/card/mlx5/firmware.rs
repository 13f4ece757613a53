// SPDX-License-Identifier: GPL-2.0

//! Owns a function's stage, pages and capabilities, and the commands that start, query and stop it.

use super::{
    counters,
    objects::{self, Numbers},
    PAGE,
};
use crate::{
    card::{
        commands::{self, parse},
        function::{monitor::Monitor, tables::Tables, Function},
        outcome::{check_reserved, require, unknown_command, Outcome},
        transport::{ports::Node, Transport},
    },
    profile::Profile,
    stats::{Objects, Rule},
};
use prm::{
    mlx5::{
        self, AccessRegister, CapabilityPage, CommandHeader, GeneralCaps, HostEndianness, Issi,
        NicVportContext, NodeDescription, Opcode, PageAddress, Pages, PagesReturned, PortSpeed,
        Register, ReplyHeader, Status, VportState, CAPABILITY_PAGE_SIZE, INLINE_SIZE,
    },
    Layout,
};
use std::{collections::BTreeSet, ops::RangeInclusive};

/// The most pages that one command gives back, so that a driver must ask until it has them all.
const MOST_RETURNED: usize = 500;
/// [`VportState::admin_state`].
const FOLLOW_LINK: u8 = 2;
/// The first P_Key, and the only one that an Ethernet port has.
const DEFAULT_PKEY: u16 = 0xffff;

prm::layout! {
    /// The arguments of QUERY_HCA_VPORT_PKEY.
    struct PkeyQuery[8] {
        /// The port; 0 on a card that has one.
        port: u8 = 0x00[19:16],
        /// The entry.
        index: u16 = 0x04[15:0],
    }

    /// The payload of its reply.
    struct Pkey[4] {
        /// The entry's value.
        pkey: u16 = 0x00[15:0],
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    #[default]
    Disabled,
    /// After ENABLE_HCA, and again after TEARDOWN_HCA.
    Enabled,
    /// After INIT_HCA.
    Open,
}

/// The firmware of an mlx5 function.
#[derive(Default)]
pub struct Firmware {
    stage: Stage,
    issi: u16,
    /// By their numbers on the bus.
    pages: BTreeSet<u64>,
    /// What SET_HCA_CAP has put in place of the profile's.
    caps: Option<GeneralCaps>,
    objects: Numbers,
}

/// For [`Call::admit`]: the command has a modifier.
const MODIFIER: u8 = 1;
/// For [`Call::admit`]: it has arguments in its inline part.
const ARGUMENTS: u8 = 2;

/// A command's message, and the room for its reply.
pub struct Call<'a> {
    /// The general capabilities that are in force.
    pub caps: GeneralCaps,
    stage: Stage,
    modifier: u16,
    input: &'a [u8],
    reply: &'a mut [u8],
}

impl Call<'_> {
    /// Requires that the function is at one of `stages`, and that only what the command `takes` is set.
    fn admit(&mut self, stages: RangeInclusive<Stage>, takes: u8) -> Outcome<&mut Self> {
        let stage = self.stage;
        require!(
            stages.contains(&stage),
            Order,
            BAD_SYS_STATE,
            "the function is {stage:?}, not {stages:?}"
        );
        let CommandHeader { opcode, modifier } = CommandHeader::decode(self.input);
        let modifier = if takes & MODIFIER == 0 { 0 } else { modifier };
        check_reserved(self.input, &CommandHeader { opcode, modifier }.encode())?;
        if takes & ARGUMENTS == 0 {
            check_reserved(self.arguments()?, &[0; INLINE_SIZE])?;
        }
        Ok(self)
    }

    /// The inline part, without the header.
    fn arguments(&self) -> Outcome<&[u8]> {
        self.payload(0)?;
        Ok(&self.input[CommandHeader::SIZE..INLINE_SIZE])
    }

    /// The first `length` bytes of the payload.
    pub fn payload(&self, length: usize) -> Outcome<&[u8]> {
        let (given, wanted) = (self.input.len(), INLINE_SIZE + length);
        require!(
            given >= wanted,
            Parameter,
            Status::BAD_INPUT_LEN,
            "the command has {given} bytes, not {wanted}"
        );
        Ok(&self.input[INLINE_SIZE..wanted])
    }

    /// Writes `bytes` at `offset` in the reply.
    fn put(&mut self, offset: usize, bytes: &[u8]) -> Outcome {
        let (room, end) = (self.reply.len(), offset + bytes.len());
        require!(
            room >= end,
            Parameter,
            Status::BAD_OUTPUT_LEN,
            "the reply has room for {room} bytes, not {end}"
        );
        self.reply[offset..end].copy_from_slice(bytes);
        Ok(())
    }
}

impl Firmware {
    pub fn mapped_bytes(&self) -> u64 {
        self.pages.len() as u64 * PAGE
    }

    /// The transport's objects, and those that only this firmware gives out.
    pub fn objects(&self, function: &Function, transport: &Transport) -> Objects {
        let common = transport.objects(function);
        Objects {
            pd: self.objects.pds.len(),
            uar: self.objects.uars.len(),
            counter_set: self.objects.counter_sets.len(),
            mpt: common.mpt + self.objects.keys.len(),
            ..common
        }
    }

    /// The general capabilities that are in force.
    fn caps(&self, profile: &Profile) -> GeneralCaps {
        self.caps.unwrap_or(profile.mlx5.hca_cap)
    }

    pub fn checksum(&self, profile: &Profile) -> u8 {
        self.caps(profile).command_checksum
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
            Opcode::QUERY_PAGES => {
                self.query_pages(function, call.admit(Enabled..=Open, MODIFIER)?)
            }
            Opcode::MANAGE_PAGES => {
                self.manage_pages(function, call.admit(Enabled..=Open, MODIFIER | ARGUMENTS)?)
            }
            Opcode::QUERY_HCA_CAP => {
                self.query_hca_cap(function, call.admit(Enabled..=Open, MODIFIER)?)
            }
            Opcode::SET_HCA_CAP => self.set_hca_cap(function, call.admit(Enabled..=Enabled, 0)?),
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
                self.access_register(function, call.admit(Enabled..=Open, MODIFIER | ARGUMENTS)?)
            }
            Opcode::QUERY_NIC_VPORT_CONTEXT => {
                self.query_nic_vport(function, &transport.node, call.admit(Open..=Open, 0)?)
            }
            Opcode::QUERY_VPORT_STATE => {
                self.query_vport_state(function, call.admit(Open..=Open, 0)?)
            }
            Opcode::QUERY_HCA_VPORT_PKEY => {
                self.query_pkey(function, call.admit(Open..=Open, ARGUMENTS)?)
            }
            Opcode::QUERY_VPORT_COUNTER => {
                counters::query_vport_counters(function, call.admit(Open..=Open, ARGUMENTS)?)
            }
            Opcode::ALLOC_Q_COUNTER => self
                .objects
                .alloc_counter_set(&function.monitor, call.admit(Open..=Open, 0)?),
            Opcode::DEALLOC_Q_COUNTER => self
                .objects
                .dealloc_counter_set(function, call.admit(Open..=Open, ARGUMENTS)?),
            Opcode::QUERY_Q_COUNTER => {
                counters::query_counter_set(function, &self.objects, call.admit(Open..=Open, 0)?)
            }
            Opcode::CREATE_MKEY => self
                .objects
                .create_mkey(function, call.admit(Open..=Open, 0)?),
            Opcode::DESTROY_MKEY => self
                .objects
                .destroy_mkey(function, call.admit(Open..=Open, ARGUMENTS)?),
            Opcode::ALLOC_PD => self
                .objects
                .alloc_pd(&function.monitor, call.admit(Open..=Open, 0)?),
            Opcode::DEALLOC_PD => self
                .objects
                .dealloc_pd(function, call.admit(Open..=Open, ARGUMENTS)?),
            Opcode::ALLOC_UAR => self
                .objects
                .alloc_uar(function, call.admit(Open..=Open, 0)?),
            Opcode::DEALLOC_UAR => self
                .objects
                .dealloc_uar(function, call.admit(Open..=Open, ARGUMENTS)?),
            Opcode::CREATE_EQ => {
                self.objects
                    .create_eq(function, &mut transport.events, call.admit(Open..=Open, 0)?)
            }
            Opcode::DESTROY_EQ => objects::destroy_eq(
                function,
                &mut transport.events,
                call.admit(Open..=Open, ARGUMENTS)?,
            ),
            _ => Err(unknown_command()),
        }
    }

    fn enable_hca(&mut self, _: &mut Call<'_>) -> Outcome {
        self.stage = Stage::Enabled;
        Ok(())
    }

    fn disable_hca(&mut self, _: &mut Call<'_>) -> Outcome {
        let held = self.pages.len();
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

    /// How many more pages firmware needs to boot, or to be opened too.
    fn pages_lacking(&self, profile: &Profile, to_open: bool) -> u32 {
        let wanted = profile.mlx5.pages;
        let wanted = wanted
            .boot
            .saturating_add(if to_open { wanted.init } else { 0 });
        wanted.saturating_sub(self.pages.len() as u32)
    }

    fn has_pages(&self, profile: &Profile, to_open: bool) -> Outcome {
        let lacking = self.pages_lacking(profile, to_open);
        require!(
            lacking == 0,
            Order,
            Status::NO_RESOURCES,
            "firmware lacks {lacking} of the pages that it needs"
        );
        Ok(())
    }

    fn query_pages(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let count = match call.modifier {
            mlx5::BOOT_PAGES => self.pages_lacking(&function.profile, false),
            mlx5::INIT_PAGES => self
                .has_pages(&function.profile, false)
                .map(|()| self.pages_lacking(&function.profile, true))?,
            _ => return Err(unknown_command()),
        };
        reply_inline(&function.monitor, call, Pages { function: 0, count })
    }

    fn manage_pages(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let Pages {
            function: id,
            count,
        } = arguments(function, call)?;
        require!(id == 0, Parameter, BAD_PARAM, "there is no function {id}");
        match call.modifier {
            mlx5::CANNOT_GIVE_PAGES => Ok(()),
            mlx5::GIVE_PAGES => self.accept_pages(&function.tables, call, count as usize),
            mlx5::TAKE_PAGES => self.return_pages(function, call, count as usize),
            _ => Err(unknown_command()),
        }
    }

    fn accept_pages(&mut self, tables: &Tables, call: &Call<'_>, count: usize) -> Outcome {
        let mut new = BTreeSet::new();
        for page in page_list(call.payload(count * PageAddress::SIZE)?)? {
            let fresh = !self.pages.contains(&page) && new.insert(page);
            require!(
                fresh,
                ObjectState,
                BAD_PARAM,
                "firmware has page {page:#x} already"
            );
            use_page(tables, page)?;
        }
        self.pages.append(&mut new);
        Ok(())
    }

    fn return_pages(&mut self, function: &Function, call: &mut Call<'_>, count: usize) -> Outcome {
        require!(
            self.stage != Stage::Open,
            Order,
            BAD_SYS_STATE,
            "an open function needs its pages"
        );
        let pages = Vec::from_iter(self.pages.iter().copied().take(count.min(MOST_RETURNED)));
        pages
            .iter()
            .try_for_each(|&page| use_page(&function.tables, page))?;
        let list = pages.iter().flat_map(|&page| PageAddress { page }.encode());
        call.put(INLINE_SIZE, &Vec::from_iter(list))?;
        reply_inline(
            &function.monitor,
            call,
            PagesReturned {
                count: pages.len() as u32,
            },
        )?;
        for page in pages {
            self.pages.remove(&page);
        }
        Ok(())
    }

    fn query_hca_cap(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.has_pages(&function.profile, false)?;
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
            // It offers no kind of table.
            CapabilityPage::FLOW_TABLE if profile.hca_cap.nic_flow_table => Ok(()),
            _ => Err(unknown_command()),
        }
    }

    fn set_hca_cap(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.has_pages(&function.profile, false)?;
        let new: GeneralCaps = parse(function, call.payload(CAPABILITY_PAGE_SIZE)?)?;
        let most = function.profile.mlx5.hca_cap;
        let allowed = GeneralCaps {
            log_max_qps: new.log_max_qps.min(most.log_max_qps),
            pkey_table_size: new.pkey_table_size.min(most.pkey_table_size),
            command_checksum: new.command_checksum,
            log_uar_page_size: new.log_uar_page_size,
            ..most
        };
        require!(
            new == allowed,
            Parameter,
            BAD_PARAM,
            "a limit is passed, or a fixed value changed"
        );
        self.caps = Some(new);
        Ok(())
    }

    fn open_function(&mut self, profile: &Profile, call: &mut Call<'_>) -> Outcome {
        const PAYLOAD: usize = mlx5::INIT_HCA_LENGTH - INLINE_SIZE;
        check_reserved(call.payload(PAYLOAD)?, &[0; PAYLOAD])?;
        self.has_pages(profile, true)?;
        require!(
            self.issi == mlx5::ISSI,
            Order,
            BAD_SYS_STATE,
            "the interface is at step {}",
            self.issi
        );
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
        transport.events = Default::default();
        self.objects = Default::default();
        self.stage = Stage::Enabled;
        Ok(())
    }

    fn access_register(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        self.has_pages(&function.profile, false)?;
        let AccessRegister { register, .. } = arguments(function, call)?;
        match (register, call.modifier) {
            (Register::HOST_ENDIANNESS, mlx5::WRITE_REGISTER) => {
                let order: HostEndianness = parse(function, call.payload(HostEndianness::SIZE)?)?;
                reply_payload(&function.monitor, call, order)
            }
            (Register::NODE_DESCRIPTION, mlx5::READ_REGISTER) => {
                // A read's payload selects nothing here, but must be there.
                call.payload(NodeDescription::SIZE)?;
                let text = crate::agent::description(&function.profile.description);
                reply_payload(&function.monitor, call, NodeDescription { text })
            }
            (Register::PPCNT, mlx5::READ_REGISTER) => counters::read_port_errors(function, call),
            (Register::PTYS, mlx5::READ_REGISTER) => {
                let PortSpeed {
                    port, protocols, ..
                } = parse(function, call.payload(PortSpeed::SIZE)?)?;
                require!(
                    (1..=self.caps(&function.profile,).num_ports).contains(&port)
                        && protocols == mlx5::PROTOCOL_ETHERNET,
                    Parameter,
                    BAD_PARAM,
                    "port {port} has no protocols {protocols:#x}"
                );
                reply_payload(
                    &function.monitor,
                    call,
                    PortSpeed {
                        port,
                        protocols,
                        ..function.profile.mlx5.port_speed
                    },
                )
            }
            _ => Err(unknown_command()),
        }
    }

    fn query_nic_vport(
        &mut self,
        function: &Function,
        node: &Node,
        call: &mut Call<'_>,
    ) -> Outcome {
        let (given, guid) = (function.profile.mlx5.nic_vport, node.guid);
        let or = |given, own| if given == 0 { own } else { given };
        // A MAC address is the GUID without its middle two bytes.
        let mac = ((guid >> 40) << 24) | (guid & 0xff_ffff);
        let context = NicVportContext {
            node_guid: guid,
            port_guid: or(given.port_guid, guid),
            system_image_guid: or(given.system_image_guid, node.system_image_guid),
            mac: or(given.mac, mac),
            ..given
        };
        reply_payload(&function.monitor, call, context)
    }

    fn query_pkey(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let PkeyQuery { port, index } = arguments(function, call)?;
        require!(
            port <= self.caps(&function.profile,).num_ports && index == 0,
            Parameter,
            BAD_PARAM,
            "port {port} has no P_Key {index}"
        );
        reply_payload(&function.monitor, call, Pkey { pkey: DEFAULT_PKEY })
    }

    fn query_vport_state(&mut self, function: &Function, call: &mut Call<'_>) -> Outcome {
        let state = (function.profile.mlx5.port_speed.active != 0).into();
        reply_inline(
            &function.monitor,
            call,
            VportState {
                admin_state: FOLLOW_LINK,
                state,
            },
        )
    }
}

pub fn arguments<L: Layout>(function: &Function, call: &Call<'_>) -> Outcome<L> {
    parse(function, call.arguments()?)
}

pub fn reply_inline(monitor: &Monitor, call: &mut Call<'_>, value: impl Layout) -> Outcome {
    call.put(ReplyHeader::SIZE, commands::output(monitor, value).as_ref())
}

pub fn reply_payload(monitor: &Monitor, call: &mut Call<'_>, value: impl Layout) -> Outcome {
    call.put(INLINE_SIZE, commands::output(monitor, value).as_ref())
}

/// Writes to a page, so that one which the card cannot reach is noticed.
fn use_page(tables: &Tables, page: u64) -> Outcome {
    Ok(tables.memory.write(page * PAGE, &[0xfe; PAGE as usize])?)
}

/// The numbers of the pages in a list of [`PageAddress`]es.
pub fn page_list(bytes: &[u8]) -> Outcome<Vec<u64>> {
    let pages = bytes.chunks(PageAddress::SIZE).map(|given| {
        let address = PageAddress::decode(given);
        require!(
            address.page != 0 && address.encode() == given,
            Parameter,
            BAD_PARAM,
            "{given:02x?} is not the address of a page"
        );
        Ok(address.page)
    });
    pages.collect()
}
