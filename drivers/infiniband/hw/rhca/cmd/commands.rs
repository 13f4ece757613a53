// SPDX-License-Identifier: GPL-2.0

//! The firmware commands of InfiniHost and ConnectX. A type parameter is the family's layout of an
//! input or a reply.

use super::{Args, Command, Done, Inbox, Opcode as AnyOpcode, Reply};
use core::marker::PhantomData;
use kernel::prelude::*;
use prm::{
    cmd::{self, MadSource, MapEntry, Mgm, Opcode},
    connectx, infinihost,
    mad::{Class, MAD_SIZE},
    qp::QpOptions,
    Layout,
};

/// Declares commands as `Name { members } = OPCODE -> Reply, |self, inbox| { arguments }`. A command
/// about a port has `OPCODE on member`, and `[Refusal]` after that gives [`Command::REFUSAL`].
macro_rules! commands {
    ($(
        $(#[$meta:meta])*
        $name:ident $(<$($life:lifetime)? $(,)? $($layout:ident)?>)? { $($member:ident: $type:ty),* } = $opcode:ident $(on $port:ident)? $([$refusal:ident])? -> $reply:ty
            $(, |$this:ident, $inbox:pat_param| $input:block)?;
    )*) => {$(
        $(#[$meta])*
        pub(crate) struct $name$(<$($life,)? $($layout)?>)? {$(pub(crate) $member: $type,)*}

        impl$(<$($life,)? $($layout: Layout)?>)? Command for $name$(<$($life,)? $($layout)?>)? {
            type Reply = $reply;

            $(const REFUSAL: $crate::cmd::Refusal = $crate::cmd::Refusal::$refusal;)?

            fn opcode(&self) -> AnyOpcode {
                Opcode::$opcode.into()
            }

            $(fn port(&self) -> Option<u8> {
                (self.$port != 0).then_some(self.$port)
            })?

            commands!(@input $($this, $inbox, $input)?);
        }
    )*};
    (@input) => {
        fn input(&self, _: &mut Inbox<'_>) -> Result<Args> {
            Ok(Args::default())
        }
    };
    (@input $this:ident, $inbox:pat_param, $input:block) => {
        fn input(&self, $inbox: &mut Inbox<'_>) -> Result<Args> {
            let $this = self;
            Ok($input)
        }
    };
}
pub(crate) use commands;

fn args(param: u64, modifier: impl Into<u32>, op_modifier: u8) -> Args {
    Args {
        param,
        modifier: modifier.into(),
        op_modifier,
    }
}

/// The arguments of a command about object `number`, with `layout` in its input mailbox.
fn boxed(inbox: &mut Inbox<'_>, layout: &impl Layout, number: impl Into<u32>) -> Result<Args> {
    inbox.put(layout).map(|()| args(0, number, 0))
}

/// Bytes of a reply that are passed on, or dropped.
pub(crate) struct Bytes<const N: usize>(pub(crate) [u8; N]);

impl<const N: usize> Reply for Bytes<N> {
    const SIZE: usize = N;

    fn parse(read: impl FnOnce(&mut [u8]) -> Result, _: u64) -> Result<Self> {
        let mut bytes = [0; N];
        read(&mut bytes).map(|()| Self(bytes))
    }
}

/// Bytes of a reply that are too many for the stack.
pub(crate) struct Boxed<const N: usize>(pub(crate) KVec<u8>);

impl<const N: usize> Reply for Boxed<N> {
    const SIZE: usize = N;

    fn parse(read: impl FnOnce(&mut [u8]) -> Result, _: u64) -> Result<Self> {
        let mut bytes = KVec::from_elem(0, Self::SIZE, GFP_KERNEL)?;
        read(&mut bytes).map(|()| Self(bytes))
    }
}

// Starting and stopping.
commands! {
    SysEn {} = SYS_EN -> Done;
    /// `ib_mthca` sends it to undo ENABLE_LAM too, in place of DISABLE_LAM, and ignores the status.
    SysDis {} = SYS_DIS [Expected] -> Done;
    EnableLam {} = ENABLE_LAM -> infinihost::QueryDdr;
    RunFw {} = RUN_FW -> Done;
    QueryFw<L> { reply: PhantomData<L> } = QUERY_FW -> L;
    QueryDdr {} = QUERY_DDR -> infinihost::QueryDdr;
    QueryDevLim {} = QUERY_DEV_LIM -> infinihost::QueryDevLim;
    QueryDevCap {} = QUERY_DEV_LIM -> connectx::QueryDevCap;
    QueryAdapter {} = QUERY_ADAPTER -> cmd::QueryAdapter;
    QueryHca {} = QUERY_HCA -> connectx::InitHca;
    ModStatCfg { config: connectx::ModStatCfg } = MOD_STAT_CFG -> Done, |c, inbox| { boxed(inbox, &c.config, 0u32)? };
    InitHca<L> { tables: L } = INIT_HCA -> Done, |c, inbox| { boxed(inbox, &c.tables, 0u32)? };
    CloseHca {} = CLOSE_HCA -> Done;
    Nop {} = NOP -> Done, |_c, _| { args(0, cmd::NOP_AT_ONCE, 0) };
}

// Context memory.
commands! {
    /// Gives the number of auxiliary pages.
    SetIcmSize { bytes: u64 } = SET_ICM_SIZE -> Done, |c, _| { args(c.bytes, 0u32, 0) };
    UnmapFa {} = UNMAP_FA -> Done;
    UnmapIcmAux {} = UNMAP_ICM_AUX -> Done;
    UnmapIcm { address: u64, pages: u32 } = UNMAP_ICM -> Done, |c, _| { args(c.address, c.pages, 0) };
}

/// MAP_FA, MAP_ICM_AUX or MAP_ICM.
pub(crate) struct Map<'a> {
    pub(crate) opcode: Opcode,
    pub(crate) entries: &'a [MapEntry],
}

impl Command for Map<'_> {
    type Reply = Done;

    fn opcode(&self) -> AnyOpcode {
        self.opcode.into()
    }

    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args> {
        self.entries.iter().try_for_each(|entry| inbox.put(entry))?;
        Ok(args(0, u32::try_from(self.entries.len())?, 0))
    }
}

// Ports.
commands! {
    QueryPort { port: u8 } = QUERY_PORT on port -> connectx::QueryPort, |c, _| { args(0, c.port, 0) };
    InitIb { port: u8, limits: infinihost::InitIb } = INIT_IB on port -> Done, |c, inbox| { boxed(inbox, &c.limits, c.port)? };
    InitPort { port: u8 } = INIT_IB on port -> Done, |c, _| { args(0, c.port, 0) };
    CloseIb { port: u8 } = CLOSE_IB on port [Logged] -> Done, |c, _| { args(0, c.port, 0) };
    SetIb<L> { port: u8, settings: L } = SET_IB on port -> Done, |c, inbox| { boxed(inbox, &c.settings, c.port)? };
    /// Port 0 stands for the whole card.
    DiagRprt { port: u8 } = DIAG_RPRT on port -> connectx::Diagnostics, |c, _| { args(0, c.port, connectx::TRANSPORT_ERRORS) };
    /// Gives a [`connectx::MadDemux`] for subnet management, and whatever follows it.
    QueryMadDemux {} = MAD_DEMUX -> Boxed<{ cmd::MAILBOX_SIZE }>, |_c, _| { args(0, Class::SUBNET.0, connectx::MAD_DEMUX_RESTRICTIONS) };
    ConfigMadDemux<'a> { masks: &'a [u8] } = MAD_DEMUX -> Done, |c, inbox| {
        inbox.bytes(c.masks)?;
        args(0, Class::SUBNET.0, connectx::MAD_DEMUX_CONFIGURE)
    };
    SetNode<'a> { desc: &'a [u8; 64] } = SET_NODE -> Done, |c, inbox| {
        inbox.bytes(c.desc)?;
        args(0, 1u32, 0)
    };
    /// `source` has the sender's LID beside it. `ignore` has the key checks to skip.
    MadIfc<'a> { port: u8, mad: &'a [u8; MAD_SIZE], source: Option<(MadSource, u16)>, ignore: u8 } = MAD_IFC on port -> Bytes<MAD_SIZE>, |c, inbox| {
        inbox.bytes(c.mad)?;
        match &c.source {
            Some((source, lid)) => {
                inbox.put(source)?;
                args(0, (u32::from(*lid) << 16) | u32::from(c.port), c.ignore | cmd::MAD_IFC_EXTENDED)
            }
            // With no sender there is nowhere to send a trap about a key.
            None => args(0, c.port, cmd::MAD_IFC_IGNORE_MKEY | cmd::MAD_IFC_IGNORE_BKEY),
        }
    };
}

// Memory regions.
commands! {
    Sw2HwMpt<L> { index: u32, entry: L } = SW2HW_MPT -> Done, |c, inbox| { boxed(inbox, &c.entry, c.index)? };
    Hw2SwMpt { index: u32 } = HW2SW_MPT -> Done, |c, _| { args(0, c.index, 1) };
    /// The firmware writes entries in pairs, so an odd one is followed by an absent one.
    WriteMtt<'a> { address: u64, entries: &'a [u8] } = WRITE_MTT -> Done, |c, inbox| {
        inbox.put(&cmd::WriteMtt { address: c.address })?;
        inbox.bytes(c.entries)?;
        args(0, u32::try_from(c.entries.len().div_ceil(16) * 2)?, 0)
    };
    SyncTpt {} = SYNC_TPT -> Done;
}

// Event, completion and shared receive queues.
commands! {
    Sw2HwEq<L> { eqn: u32, context: L } = SW2HW_EQ -> Done, |c, inbox| { boxed(inbox, &c.context, c.eqn)? };
    MapEq { eqn: u32, events: u64 } = MAP_EQ -> Done, |c, _| { args(c.events, c.eqn, 0) };
    UnmapEq { eqn: u32, events: u64 } = MAP_EQ [Logged] -> Done, |c, _| { args(c.events, c.eqn | cmd::MAP_EQ_UNMAP, 0) };
    Sw2HwCq<L> { cqn: u32, context: L } = SW2HW_CQ -> Done, |c, inbox| { boxed(inbox, &c.context, c.cqn)? };
    ModifyCq<L> { cqn: u32, context: L, what: u8 } = RESIZE_CQ -> Done, |c, inbox| {
        inbox.put(&c.context)?;
        args(0, c.cqn, c.what)
    };
    Sw2HwSrq<L> { srqn: u32, context: L } = SW2HW_SRQ -> Done, |c, inbox| { boxed(inbox, &c.context, c.srqn)? };
    QuerySrq<L> { srqn: u32, reply: PhantomData<L> } = QUERY_SRQ -> L, |c, _| { args(0, c.srqn, 0) };
    ArmSrq { srqn: u32, limit: u32 } = ARM_SRQ -> Done, |c, _| { args(c.limit.into(), c.srqn, 0) };
}

/// Takes queue `number` back from the card, with the command `OPCODE`.
pub(crate) struct Hw2Sw<const OPCODE: u16> {
    number: u32,
    /// Nothing reads the context, but `ib_mthca` has always asked for it.
    with_context: bool,
}

pub(crate) type Hw2SwEq = Hw2Sw<{ Opcode::HW2SW_EQ.0 }>;
pub(crate) type Hw2SwCq = Hw2Sw<{ Opcode::HW2SW_CQ.0 }>;
pub(crate) type Hw2SwSrq = Hw2Sw<{ Opcode::HW2SW_SRQ.0 }>;

impl<const OPCODE: u16> Hw2Sw<OPCODE> {
    pub(crate) fn infinihost(number: u32) -> Self {
        Self {
            number,
            with_context: true,
        }
    }

    pub(crate) fn connectx(number: u32) -> Self {
        Self {
            number,
            with_context: false,
        }
    }
}

impl<const OPCODE: u16> Command for Hw2Sw<OPCODE> {
    type Reply = Done;

    fn opcode(&self) -> AnyOpcode {
        Opcode(OPCODE).into()
    }

    fn input(&self, _: &mut Inbox<'_>) -> Result<Args> {
        Ok(args(0, self.number, u8::from(!self.with_context)))
    }

    fn reply_size(&self) -> usize {
        // No queue's context is longer.
        usize::from(self.with_context) * <infinihost::CqContext as Layout>::SIZE
    }
}

/// The largest entry of the multicast table.
pub(crate) const MAX_MGM_SIZE: usize = 1024;

// Queue pairs and multicast.
commands! {
    /// `how` says that any state will do, and on InfiniHost that no context is wanted back.
    ResetQp { qpn: u32, how: u8 } = TO_RST_QP -> Done, |c, _| { args(0, c.qpn, c.how) };
    /// Gives [`QpOptions`], then the context.
    QueryQp { qpn: u32 } = QUERY_QP -> Bytes<0x108>, |c, _| { args(0, c.qpn, 0) };
    /// InfiniHost takes QP0 (`kind` 0) and QP1 apart. Number 0 gives them back.
    ConfSpecialQp { qpn: u32, kind: u8 } = CONF_SPECIAL_QP [Logged] -> Done, |c, _| { args(0, c.qpn, c.kind) };
    MgidHash<'a> { gid: &'a [u8; 16] } = MGID_HASH -> Done, |c, inbox| {
        inbox.bytes(c.gid)?;
        Args::default()
    };
    /// Gives an [`Mgm`], then its members.
    ReadMgm { index: u32 } = READ_MGM -> Bytes<MAX_MGM_SIZE>, |c, _| { args(0, c.index, 0) };
    WriteMgm<'a> { index: u32, header: Mgm, members: &'a [cmd::MgmMember] } = WRITE_MGM -> Done, |c, inbox| {
        inbox.put(&c.header)?;
        c.members.iter().try_for_each(|member| inbox.put(member))?;
        args(0, c.index, 0)
    };
}

/// Any transition of a queue pair but that to reset.
pub(crate) struct ModifyQp<L> {
    pub(crate) opcode: Opcode,
    pub(crate) qpn: u32,
    pub(crate) notify_drained: bool,
    pub(crate) options: QpOptions,
    pub(crate) context: L,
}

impl<L: Layout> Command for ModifyQp<L> {
    type Reply = Done;

    fn opcode(&self) -> AnyOpcode {
        self.opcode.into()
    }

    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args> {
        inbox.put(&self.options)?;
        boxed(
            inbox,
            &self.context,
            self.qpn
                | if self.notify_drained {
                    cmd::SQD_EVENT
                } else {
                    0
                },
        )
    }
}
