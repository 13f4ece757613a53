// SPDX-License-Identifier: GPL-2.0

//! The commands that start, query and stop a function.

use super::PAGE;
use crate::{
    card::{
        commands::{check_reserved, require, unknown_command, Outcome},
        Card,
    },
    stats::Rule,
};
use prm::{
    mlx5::{
        self, AccessRegister, CapabilityPage, CommandHeader, GeneralCaps, HostEndianness, Issi,
        NicVportContext, NodeDescription, Opcode, PageAddress, Pages, PagesReturned, PortSpeed,
        Register, ReplyHeader, Status, VportState, CAPABILITY_PAGE_SIZE, INLINE_SIZE,
    },
    Layout,
};
use std::collections::BTreeSet;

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

#[derive(Default)]
pub struct Firmware {
    stage: Stage,
    issi: u16,
    /// By their numbers on the bus.
    pub pages: BTreeSet<u64>,
    /// What SET_HCA_CAP has put in place of the profile's.
    caps: Option<GeneralCaps>,
}

/// A command's message, and the room for its reply.
pub struct Call<'a> {
    modifier: u16,
    input: &'a [u8],
    reply: &'a mut [u8],
}

impl Call<'_> {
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

impl Card {
    /// The general capabilities that are in force.
    pub(super) fn caps(&self) -> GeneralCaps {
        self.state
            .mlx5
            .firmware
            .caps
            .unwrap_or(self.profile.mlx5.hca_cap)
    }

    pub(super) fn checksum(&self) -> u8 {
        self.caps().command_checksum
    }

    pub(super) fn arguments<L: Layout>(&self, call: &Call<'_>) -> Outcome<L> {
        self.parse(call.arguments()?)
    }

    pub(super) fn reply_inline(&self, call: &mut Call<'_>, value: impl Layout) -> Outcome {
        call.put(ReplyHeader::SIZE, self.output(value).as_ref())
    }

    pub(super) fn reply_payload(&self, call: &mut Call<'_>, value: impl Layout) -> Outcome {
        call.put(INLINE_SIZE, self.output(value).as_ref())
    }

    /// Runs a command, and fills in all of `reply` but its header.
    pub(super) fn execute_mlx5(&mut self, input: &[u8], reply: &mut [u8]) -> Outcome {
        use Stage::{Disabled, Enabled, Open};
        type Handler = fn(&mut Card, &mut Call<'_>) -> Outcome;
        const MODIFIER: u8 = 1;
        const ARGUMENTS: u8 = 2;

        let CommandHeader { opcode, modifier } = CommandHeader::decode(input);
        let (stages, takes, handler): (_, u8, Handler) = match opcode {
            Opcode::NOP => (Enabled..=Open, 0, |_, _| Ok(())),
            Opcode::ENABLE_HCA => (Disabled..=Disabled, 0, Self::enable_hca),
            Opcode::DISABLE_HCA => (Enabled..=Enabled, 0, Self::disable_hca),
            Opcode::QUERY_ISSI => (Enabled..=Open, 0, Self::query_issi),
            Opcode::SET_ISSI => (Enabled..=Enabled, ARGUMENTS, Self::set_issi),
            Opcode::QUERY_PAGES => (Enabled..=Open, MODIFIER, Self::query_pages),
            Opcode::MANAGE_PAGES => (Enabled..=Open, MODIFIER | ARGUMENTS, Self::manage_pages),
            Opcode::QUERY_HCA_CAP => (Enabled..=Open, MODIFIER, Self::query_hca_cap),
            Opcode::SET_HCA_CAP => (Enabled..=Enabled, 0, Self::set_hca_cap),
            Opcode::INIT_HCA => (Enabled..=Enabled, 0, Self::open_function),
            Opcode::TEARDOWN_HCA => (Open..=Open, 0, Self::teardown_hca),
            Opcode::QUERY_ADAPTER => (Enabled..=Open, 0, |card, call| {
                card.reply_payload(call, card.profile.mlx5.adapter)
            }),
            Opcode::ACCESS_REG => (Enabled..=Open, MODIFIER | ARGUMENTS, Self::access_register),
            Opcode::QUERY_NIC_VPORT_CONTEXT => (Open..=Open, 0, Self::query_nic_vport),
            Opcode::QUERY_VPORT_STATE => (Open..=Open, 0, Self::query_vport_state),
            Opcode::QUERY_HCA_VPORT_PKEY => (Open..=Open, ARGUMENTS, Self::query_pkey),
            Opcode::QUERY_VPORT_COUNTER => (Open..=Open, ARGUMENTS, Self::query_vport_counters),
            Opcode::ALLOC_Q_COUNTER => (Open..=Open, 0, Self::alloc_counter_set),
            Opcode::DEALLOC_Q_COUNTER => (Open..=Open, ARGUMENTS, Self::dealloc_counter_set),
            Opcode::QUERY_Q_COUNTER => (Open..=Open, 0, Self::query_counter_set),
            Opcode::CREATE_MKEY => (Open..=Open, 0, Self::create_mkey),
            Opcode::DESTROY_MKEY => (Open..=Open, ARGUMENTS, Self::destroy_mkey),
            Opcode::ALLOC_PD => (Open..=Open, 0, Self::alloc_pd),
            Opcode::DEALLOC_PD => (Open..=Open, ARGUMENTS, Self::dealloc_pd),
            Opcode::ALLOC_UAR => (Open..=Open, 0, Self::alloc_uar),
            Opcode::DEALLOC_UAR => (Open..=Open, ARGUMENTS, Self::dealloc_uar),
            Opcode::CREATE_EQ => (Open..=Open, 0, Self::create_eq),
            Opcode::DESTROY_EQ => (Open..=Open, ARGUMENTS, Self::destroy_eq),
            _ => return Err(unknown_command()),
        };
        let stage = self.state.mlx5.firmware.stage;
        require!(
            stages.contains(&stage),
            Order,
            BAD_SYS_STATE,
            "the function is {stage:?}, not {stages:?}"
        );

        let mut call = Call {
            modifier,
            input,
            reply,
        };
        let modifier = if takes & MODIFIER == 0 { 0 } else { modifier };
        check_reserved(input, &CommandHeader { opcode, modifier }.encode())?;
        if takes & ARGUMENTS == 0 {
            check_reserved(call.arguments()?, &[0; INLINE_SIZE])?;
        }
        handler(self, &mut call)
    }

    fn enable_hca(&mut self, _: &mut Call<'_>) -> Outcome {
        self.state.mlx5.firmware.stage = Stage::Enabled;
        Ok(())
    }

    fn disable_hca(&mut self, _: &mut Call<'_>) -> Outcome {
        let firmware = &mut self.state.mlx5.firmware;
        let held = firmware.pages.len();
        require!(
            held == 0,
            Leak,
            BAD_SYS_STATE,
            "firmware still has {held} pages"
        );
        *firmware = Firmware::default();
        Ok(())
    }

    fn query_issi(&mut self, call: &mut Call<'_>) -> Outcome {
        let current = self.state.mlx5.firmware.issi;
        self.reply_inline(call, Issi { current })?;
        self.reply_payload(call, self.profile.mlx5.issi)
    }

    fn set_issi(&mut self, call: &mut Call<'_>) -> Outcome {
        let Issi { current } = self.arguments(call)?;
        let steps = self.profile.mlx5.issi.steps;
        require!(
            steps
                .checked_shr(current.into())
                .is_some_and(|steps| steps & 1 != 0),
            Parameter,
            BAD_PARAM,
            "firmware has no step {current}"
        );
        self.state.mlx5.firmware.issi = current;
        Ok(())
    }

    /// How many more pages firmware needs to boot, or to be opened too.
    fn pages_lacking(&self, to_open: bool) -> u32 {
        let wanted = self.profile.mlx5.pages;
        let wanted = wanted
            .boot
            .saturating_add(if to_open { wanted.init } else { 0 });
        wanted.saturating_sub(self.state.mlx5.firmware.pages.len() as u32)
    }

    fn has_pages(&self, to_open: bool) -> Outcome {
        let lacking = self.pages_lacking(to_open);
        require!(
            lacking == 0,
            Order,
            Status::NO_RESOURCES,
            "firmware lacks {lacking} of the pages that it needs"
        );
        Ok(())
    }

    fn query_pages(&mut self, call: &mut Call<'_>) -> Outcome {
        let count = match call.modifier {
            mlx5::BOOT_PAGES => self.pages_lacking(false),
            mlx5::INIT_PAGES => self.has_pages(false).map(|()| self.pages_lacking(true))?,
            _ => return Err(unknown_command()),
        };
        self.reply_inline(call, Pages { function: 0, count })
    }

    fn manage_pages(&mut self, call: &mut Call<'_>) -> Outcome {
        let Pages { function, count } = self.arguments(call)?;
        require!(
            function == 0,
            Parameter,
            BAD_PARAM,
            "there is no function {function}"
        );
        match call.modifier {
            mlx5::CANNOT_GIVE_PAGES => Ok(()),
            mlx5::GIVE_PAGES => self.accept_pages(call, count as usize),
            mlx5::TAKE_PAGES => self.return_pages(call, count as usize),
            _ => Err(unknown_command()),
        }
    }

    /// Writes to a page, so that one which the card cannot reach is noticed.
    fn use_page(&self, page: u64) -> Outcome {
        Ok(self
            .tables
            .memory
            .write(page * PAGE, &[0xfe; PAGE as usize])?)
    }

    fn accept_pages(&mut self, call: &Call<'_>, count: usize) -> Outcome {
        let mut new = BTreeSet::new();
        for page in page_list(call.payload(count * PageAddress::SIZE)?)? {
            let fresh = !self.state.mlx5.firmware.pages.contains(&page) && new.insert(page);
            require!(
                fresh,
                ObjectState,
                BAD_PARAM,
                "firmware has page {page:#x} already"
            );
            self.use_page(page)?;
        }
        self.state.mlx5.firmware.pages.append(&mut new);
        Ok(())
    }

    fn return_pages(&mut self, call: &mut Call<'_>, count: usize) -> Outcome {
        let firmware = &self.state.mlx5.firmware;
        require!(
            firmware.stage != Stage::Open,
            Order,
            BAD_SYS_STATE,
            "an open function needs its pages"
        );
        let pages = Vec::from_iter(
            firmware
                .pages
                .iter()
                .copied()
                .take(count.min(MOST_RETURNED)),
        );
        pages.iter().try_for_each(|&page| self.use_page(page))?;
        let list = pages.iter().flat_map(|&page| PageAddress { page }.encode());
        call.put(INLINE_SIZE, &Vec::from_iter(list))?;
        self.reply_inline(
            call,
            PagesReturned {
                count: pages.len() as u32,
            },
        )?;
        for page in pages {
            self.state.mlx5.firmware.pages.remove(&page);
        }
        Ok(())
    }

    fn query_hca_cap(&mut self, call: &mut Call<'_>) -> Outcome {
        self.has_pages(false)?;
        call.put(INLINE_SIZE, &[0; CAPABILITY_PAGE_SIZE])?;
        let (profile, page) = (&self.profile.mlx5, CapabilityPage(call.modifier >> 1));
        match page {
            CapabilityPage::GENERAL if call.modifier == page.current() => {
                self.reply_payload(call, self.caps())
            }
            CapabilityPage::GENERAL => self.reply_payload(call, profile.hca_cap),
            CapabilityPage::ETHERNET if profile.hca_cap.ethernet_offloads => {
                self.reply_payload(call, profile.ethernet_cap)
            }
            // It offers no kind of table.
            CapabilityPage::FLOW_TABLE if profile.hca_cap.nic_flow_table => Ok(()),
            _ => Err(unknown_command()),
        }
    }

    fn set_hca_cap(&mut self, call: &mut Call<'_>) -> Outcome {
        self.has_pages(false)?;
        let new: GeneralCaps = self.parse(call.payload(CAPABILITY_PAGE_SIZE)?)?;
        let most = self.profile.mlx5.hca_cap;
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
        self.state.mlx5.firmware.caps = Some(new);
        Ok(())
    }

    fn open_function(&mut self, call: &mut Call<'_>) -> Outcome {
        const PAYLOAD: usize = mlx5::INIT_HCA_LENGTH - INLINE_SIZE;
        check_reserved(call.payload(PAYLOAD)?, &[0; PAYLOAD])?;
        self.has_pages(true)?;
        let firmware = &mut self.state.mlx5.firmware;
        require!(
            firmware.issi == mlx5::ISSI,
            Order,
            BAD_SYS_STATE,
            "the interface is at step {}",
            firmware.issi
        );
        firmware.stage = Stage::Open;
        Ok(())
    }

    fn teardown_hca(&mut self, _: &mut Call<'_>) -> Outcome {
        let left = self.objects();
        if left != Default::default() {
            self.blame(
                Rule::Leak,
                "TEARDOWN_HCA",
                format!("the card still owns {left:?}"),
            );
        }
        self.state.events = Default::default();
        self.state.mlx5.objects = Default::default();
        self.state.mlx5.firmware.stage = Stage::Enabled;
        Ok(())
    }

    fn access_register(&mut self, call: &mut Call<'_>) -> Outcome {
        self.has_pages(false)?;
        let AccessRegister { register, .. } = self.arguments(call)?;
        match (register, call.modifier) {
            (Register::HOST_ENDIANNESS, mlx5::WRITE_REGISTER) => {
                let order: HostEndianness = self.parse(call.payload(HostEndianness::SIZE)?)?;
                self.reply_payload(call, order)
            }
            (Register::NODE_DESCRIPTION, mlx5::READ_REGISTER) => {
                // A read's payload selects nothing here, but must be there.
                call.payload(NodeDescription::SIZE)?;
                let text = crate::agent::description(&self.profile.description);
                self.reply_payload(call, NodeDescription { text })
            }
            (Register::PPCNT, mlx5::READ_REGISTER) => self.read_port_errors(call),
            (Register::PTYS, mlx5::READ_REGISTER) => {
                let PortSpeed {
                    port, protocols, ..
                } = self.parse(call.payload(PortSpeed::SIZE)?)?;
                require!(
                    (1..=self.caps().num_ports).contains(&port)
                        && protocols == mlx5::PROTOCOL_ETHERNET,
                    Parameter,
                    BAD_PARAM,
                    "port {port} has no protocols {protocols:#x}"
                );
                self.reply_payload(
                    call,
                    PortSpeed {
                        port,
                        protocols,
                        ..self.profile.mlx5.port_speed
                    },
                )
            }
            _ => Err(unknown_command()),
        }
    }

    fn query_nic_vport(&mut self, call: &mut Call<'_>) -> Outcome {
        let (given, guid) = (self.profile.mlx5.nic_vport, self.node.guid);
        let or = |given, own| if given == 0 { own } else { given };
        // A MAC address is the GUID without its middle two bytes.
        let mac = ((guid >> 40) << 24) | (guid & 0xff_ffff);
        let context = NicVportContext {
            node_guid: guid,
            port_guid: or(given.port_guid, guid),
            system_image_guid: or(given.system_image_guid, self.node.system_image_guid),
            mac: or(given.mac, mac),
            ..given
        };
        self.reply_payload(call, context)
    }

    fn query_pkey(&mut self, call: &mut Call<'_>) -> Outcome {
        let PkeyQuery { port, index } = self.arguments(call)?;
        require!(
            port <= self.caps().num_ports && index == 0,
            Parameter,
            BAD_PARAM,
            "port {port} has no P_Key {index}"
        );
        self.reply_payload(call, Pkey { pkey: DEFAULT_PKEY })
    }

    fn query_vport_state(&mut self, call: &mut Call<'_>) -> Outcome {
        let state = (self.profile.mlx5.port_speed.active != 0).into();
        self.reply_inline(
            call,
            VportState {
                admin_state: FOLLOW_LINK,
                state,
            },
        )
    }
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
