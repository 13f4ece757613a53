// SPDX-License-Identifier: GPL-2.0

//! The firmware commands of mlx5. Their eight inline bytes of arguments are the immediate input.

use crate::{
    cmd::{commands, Args, Boxed, Code, Command, Done, Inbox},
    prelude::*,
};
use prm::mlx5::{
    self as hw, AccessRegister, CapabilityPage, Opcode, Register, CAPABILITY_PAGE_SIZE,
};

/// The pages that one command can give or take.
pub(super) const PAGES_AT_ONCE: usize = prm::cmd::MAILBOX_SIZE / hw::PageAddress::SIZE;

fn args(op_modifier: u16, inline: [u8; 8]) -> Result<Args> {
    Ok(Args {
        param: u64::from_be_bytes(inline),
        modifier: 0,
        op_modifier: op_modifier.try_into()?,
    })
}

fn pages(count: usize) -> Result<[u8; 8]> {
    let count = count.try_into()?;
    Ok(hw::Pages { function: 0, count }.encode())
}

/// Reads or writes a `register`. For a read, its `contents` say which port or group is meant.
fn access(
    inbox: &mut Inbox<'_>,
    direction: u16,
    register: Register,
    contents: &impl Layout,
) -> Result<Args> {
    inbox.put(contents)?;
    let argument = 0;
    args(direction, AccessRegister { register, argument }.encode())
}

commands! {
    EnableHca {} = ENABLE_HCA -> Done;
    DisableHca {} = DISABLE_HCA -> Done;
    QueryIssi {} = QUERY_ISSI -> hw::SupportedIssi;
    SetIssi {} = SET_ISSI -> Done, |_c, _| { args(0, hw::Issi { current: hw::ISSI }.encode())? };
    /// Its immediate output is [`hw::Pages`].
    QueryPages { stage: u16 } = QUERY_PAGES -> Done, |c, _| { args(c.stage, [0; 8])? };
    GivePages<'a> { addresses: &'a [u64] } = MANAGE_PAGES -> Done, |c, inbox| {
        for address in c.addresses {
            inbox.put(&hw::PageAddress { page: address >> hw::PAGE_SHIFT })?;
        }
        args(hw::GIVE_PAGES, pages(c.addresses.len())?)?
    };
    SetEndianness {} = ACCESS_REG -> hw::HostEndianness, |_c, inbox| {
        let endianness = hw::HostEndianness { big: cfg!(target_endian = "big") };
        access(inbox, hw::WRITE_REGISTER, Register::HOST_ENDIANNESS, &endianness)?
    };
    QueryHcaCap { page: CapabilityPage } = QUERY_HCA_CAP -> Boxed<CAPABILITY_PAGE_SIZE>, |c, _| {
        args(c.page.current(), [0; 8])?
    };
    SetHcaCap<'a> { general: &'a [u8] } = SET_HCA_CAP -> Done, |c, inbox| {
        inbox.bytes(c.general)?;
        args(CapabilityPage::GENERAL.maximum(), [0; 8])?
    };
    InitHca {} = INIT_HCA -> Done, |_c, inbox| {
        inbox.bytes(&[0; hw::INIT_HCA_LENGTH - hw::INLINE_SIZE])?;
        Args::default()
    };
    TeardownHca {} = TEARDOWN_HCA -> Done;
    QueryAdapter {} = QUERY_ADAPTER -> hw::Adapter;
    QueryVport {} = QUERY_NIC_VPORT_CONTEXT -> hw::NicVportContext;
    QueryDescription {} = ACCESS_REG -> hw::NodeDescription, |_c, inbox| {
        access(inbox, hw::READ_REGISTER, Register::NODE_DESCRIPTION, &hw::NodeDescription::default())?
    };
    QuerySpeed { port: u8 } = ACCESS_REG on port -> hw::PortSpeed, |c, inbox| {
        let which = hw::PortSpeed { port: c.port, protocols: hw::PROTOCOL_ETHERNET, ..Default::default() };
        access(inbox, hw::READ_REGISTER, Register::PTYS, &which)?
    };
    QueryPortErrors { port: u8 } = ACCESS_REG on port -> hw::PortErrors, |c, inbox| {
        let which = hw::PortErrors { port: c.port, group: hw::INFINIBAND_COUNTERS, ..Default::default() };
        access(inbox, hw::READ_REGISTER, Register::PPCNT, &which)?
    };
    QueryVportCounters { which: hw::VportCounterQuery } = QUERY_VPORT_COUNTER -> hw::VportCounters, |c, inbox| {
        inbox.bytes(&[0; hw::VPORT_COUNTER_QUERY_SIZE])?;
        args(0, c.which.encode())?
    };
    /// Its immediate output is a [`hw::CounterSet`].
    AllocCounterSet {} = ALLOC_Q_COUNTER -> Done;
    DeallocCounterSet { set: hw::CounterSet } = DEALLOC_Q_COUNTER [Logged] -> Done, |c, _| { args(0, c.set.encode())? };
    QueryCounterSet { set: hw::CounterSet } = QUERY_Q_COUNTER -> hw::QueueCounters, |c, inbox| {
        inbox.put(&hw::CounterSetQuery { number: c.set.number })?;
        Args::default()
    };
}

/// Its immediate output is [`hw::PagesReturned`]. Their addresses do not matter, as all are freed together.
pub(super) struct TakePages {
    pub(super) count: usize,
}

impl Command for TakePages {
    type Reply = Done;

    fn opcode(&self) -> Code {
        Opcode::MANAGE_PAGES.into()
    }

    fn input(&self, _: &mut Inbox<'_>) -> Result<Args> {
        args(hw::TAKE_PAGES, pages(self.count)?)
    }

    fn reply_size(&self) -> usize {
        self.count * hw::PageAddress::SIZE
    }
}
