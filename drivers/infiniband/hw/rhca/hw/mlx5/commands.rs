// SPDX-License-Identifier: GPL-2.0

//! The firmware commands of mlx5. Their eight inline bytes of arguments are the immediate input.

use crate::{
    cmd::{commands, Args, Boxed, Bytes, Code, Command, Done, Inbox},
    prelude::*,
};
use prm::mad::MAD_SIZE;
use prm::mlx5::{
    self as hw, AccessRegister, CapabilityPage, Opcode, Register, CAPABILITY_PAGE_SIZE,
};

/// The pages that one command can take back.
pub(super) const PAGES_AT_ONCE: usize = prm::cmd::MAILBOX_SIZE / hw::PageAddress::SIZE;

fn args(op_modifier: u16, inline: [u8; 8]) -> Result<Args> {
    Ok(Args {
        param: u64::from_be_bytes(inline),
        modifier: 0,
        op_modifier: op_modifier.try_into()?,
    })
}

/// Inline arguments. A value that is too wide for its field is refused, not cut.
pub(super) fn inline(arguments: &impl Layout<Bytes = [u8; 8]>) -> Result<[u8; 8]> {
    arguments
        .overflow()
        .map_or(Ok(arguments.encode()), |_| Err(EINVAL))
}

/// The arguments of a command that names only an object.
fn naming(number: u32) -> Result<Args> {
    args(0, inline(&hw::ObjectNumber { number })?)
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
    CannotGivePages {} = MANAGE_PAGES -> Done, |_c, _| { args(hw::CANNOT_GIVE_PAGES, [0; 8])? };
    SetEndianness {} = ACCESS_REG -> hw::HostEndianness, |_c, inbox| {
        let endianness = hw::HostEndianness { big: cfg!(target_endian = "big") };
        access(inbox, hw::WRITE_REGISTER, Register::HOST_ENDIANNESS, &endianness)?
    };
    /// `which` is a page's maxima, or its current values.
    QueryHcaCap { which: u16 } = QUERY_HCA_CAP -> Boxed<CAPABILITY_PAGE_SIZE>, |c, _| {
        args(c.which, [0; 8])?
    };
    SetHcaCap<'a> { page: CapabilityPage, bytes: &'a [u8] } = SET_HCA_CAP -> Done, |c, inbox| {
        inbox.bytes(c.bytes)?;
        args(c.page.maximum(), [0; 8])?
    };
    InitHca {} = INIT_HCA -> Done, |_c, inbox| {
        inbox.bytes(&[0; hw::INIT_HCA_LENGTH - hw::INLINE_SIZE])?;
        Args::default()
    };
    TeardownHca {} = TEARDOWN_HCA -> Done;
    QueryAdapter {} = QUERY_ADAPTER -> hw::Adapter;
    QueryVport {} = QUERY_NIC_VPORT_CONTEXT -> hw::NicVportContext;
    ReadRegister<L> { register: Register, which: L } = ACCESS_REG -> L, |c, inbox| {
        access(inbox, hw::READ_REGISTER, c.register, &c.which)?
    };
    WriteRegister<L> { register: Register, contents: L } = ACCESS_REG -> L, |c, inbox| {
        access(inbox, hw::WRITE_REGISTER, c.register, &c.contents)?
    };

    /// Any command that names only an object, or has no arguments if `number` is 0. If it makes an
    /// object, its immediate output is [`hw::ObjectNumber`].
    Numbered { opcode: Opcode, number: u32 } = (opcode) -> Done, |c, _| { naming(c.number)? };
    QueryQp { number: u32 } = QUERY_QP -> Bytes<{ hw::QUERY_QP_REPLY_SIZE }>, |c, _| { naming(c.number)? };
    QuerySq { number: u32 } = QUERY_SQ -> hw::SqParameters, |c, _| { naming(c.number)? };
    QueryRmp { number: u32 } = QUERY_RMP -> hw::RmpParameters, |c, _| { naming(c.number)? };
    QueryXrcSrq { number: u32 } = QUERY_XRC_SRQ -> hw::XrcSrqContext, |c, _| { naming(c.number)? };
    ArmXrcSrq { number: u32, limit: u16 } = ARM_XRC_SRQ -> Done, |c, _| {
        args(hw::ARM_XRC_SRQ_LIMIT, inline(&hw::ArmXrcSrq { number: c.number, limit: c.limit })?)?
    };

    /// `ignore` has the bits of the keys that are not checked.
    MadIfc<'a> { port: u8, mad: &'a [u8; MAD_SIZE], ignore: u16 } = MAD_IFC on port
        -> Bytes<MAD_SIZE>, |c, inbox| {
        inbox.bytes(c.mad)?;
        args(c.ignore, hw::MadIfc { remote_lid: 0, port: c.port }.encode())?
    };
    QueryHcaVport { which: hw::VportQuery } = QUERY_HCA_VPORT_CONTEXT -> hw::HcaVportContext, |c, _| {
        args(0, c.which.encode())?
    };
    ModifyHcaVport { which: hw::VportQuery, change: hw::HcaVportContext } = MODIFY_HCA_VPORT_CONTEXT
        -> Done, |c, inbox| {
        inbox.put(&c.change)?;
        args(0, c.which.encode())?
    };
    QueryGid { which: hw::VportQuery } = QUERY_HCA_VPORT_GID -> hw::VportGid, |c, _| {
        args(0, c.which.encode())?
    };
    QueryPkey { which: hw::VportQuery } = QUERY_HCA_VPORT_PKEY -> hw::VportPkey, |c, _| {
        args(0, c.which.encode())?
    };

    QueryVportCounters { which: hw::VportCounterQuery } = QUERY_VPORT_COUNTER -> hw::VportCounters, |c, inbox| {
        inbox.bytes(&[0; hw::VPORT_COUNTER_QUERY_SIZE])?;
        args(0, c.which.encode())?
    };
    QueryCounterSet { number: u8 } = QUERY_Q_COUNTER -> hw::QueueCounters, |c, inbox| {
        inbox.put(&hw::CounterSetQuery { number: c.number })?;
        Args::default()
    };
}

/// A command that makes or changes an object. A list of pages may follow its context.
pub(super) struct WithContext<'a, L> {
    pub(super) opcode: Opcode,
    pub(super) op_modifier: u16,
    pub(super) arguments: [u8; 8],
    pub(super) context: &'a L,
    pub(super) pages: &'a [u8],
}

impl<L: Layout> Command for WithContext<'_, L> {
    type Reply = Done;

    fn opcode(&self) -> Code {
        self.opcode.into()
    }

    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args> {
        inbox.put(self.context)?;
        inbox.bytes(self.pages)?;
        args(self.op_modifier, self.arguments)
    }

    fn input_size(&self) -> usize {
        L::SIZE + self.pages.len()
    }
}

pub(super) struct GivePages<'a> {
    pub(super) addresses: &'a [u64],
}

impl Command for GivePages<'_> {
    type Reply = Done;

    fn opcode(&self) -> Code {
        Opcode::MANAGE_PAGES.into()
    }

    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args> {
        for address in self.addresses {
            inbox.put(&hw::PageAddress {
                page: address >> hw::PAGE_SHIFT,
            })?;
        }
        args(hw::GIVE_PAGES, pages(self.addresses.len())?)
    }

    fn input_size(&self) -> usize {
        self.addresses.len() * hw::PageAddress::SIZE
    }
}

/// Its immediate output is [`hw::PagesReturned`], and its mailbox has their addresses.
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
