// SPDX-License-Identifier: GPL-2.0

//! The firmware commands that InfiniHost and ConnectX both have. A type parameter is the family's
//! layout of an input or a reply.

use super::IcmFamily;
use crate::{
    cmd::{commands, Args, Bytes, Code, Command, Done, Inbox, Loan},
    prelude::*,
};
use core::marker::PhantomData;
use prm::{
    cmd::{self, MadSource, MapEntry, Mgm, Opcode},
    mad::MAD_SIZE,
    qp::{QpOptions, QP_CONTEXT_OFFSET},
};

/// The op modifier of a HW2SW command that wants no context back.
const NO_CONTEXT: u8 = 1;
/// The longest context of an EQ, a CQ or an SRQ.
const MAX_QUEUE_CONTEXT_SIZE: usize = 0x40;
/// The reply to QUERY_QP: [`QpOptions`], and the longest QP context.
pub(crate) const QUERY_QP_SIZE: usize = QP_CONTEXT_OFFSET + 0x100;
/// The largest entry of the multicast table.
pub(crate) const MAX_MGM_SIZE: usize = 1024;

// Starting and stopping.
commands! {
    RunFw {} = RUN_FW -> Done;
    QueryFw<L> { reply: PhantomData<L> } = QUERY_FW -> L;
    QueryDevLim<L> { reply: PhantomData<L> } = QUERY_DEV_LIM -> L;
    QueryAdapter {} = QUERY_ADAPTER -> cmd::QueryAdapter;
    InitHca<L> { tables: L } = INIT_HCA -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.tables, 0u32)?
    };
    CloseHca {} = CLOSE_HCA -> Done;
    Nop {} = NOP -> Done, |_c, _| { Args::about(cmd::NOP_AT_ONCE) };
}

// ICM.
commands! {
    /// Its immediate output is the number of auxiliary pages.
    SetIcmSize { bytes: u64 } = SET_ICM_SIZE -> Done, |c, _| { Args::new(c.bytes, 0u32, 0) };
    UnmapFa {} = UNMAP_FA -> Done;
    UnmapIcmAux {} = UNMAP_ICM_AUX -> Done;
    UnmapIcm { address: u64, pages: u32 } = UNMAP_ICM -> Done, |c, _| {
        Args::new(c.address, c.pages, 0)
    };
}

/// MAP_FA, MAP_ICM_AUX or MAP_ICM.
pub(super) struct Map<'a> {
    pub(super) opcode: Opcode,
    pub(super) entries: &'a [MapEntry],
}

impl Command for Map<'_> {
    type Reply = Done;

    fn opcode(&self) -> Code {
        self.opcode.into()
    }

    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args> {
        self.entries.iter().try_for_each(|entry| inbox.put(entry))?;
        Ok(Args::about(u32::try_from(self.entries.len())?))
    }
}

// Ports.
commands! {
    CloseIb { port: u8 } = CLOSE_IB on port [Logged] -> Done, |c, _| { Args::about(c.port) };
    SetIb<L> { port: u8, settings: L } = SET_IB on port -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.settings, c.port)?
    };
    /// `source` is the MAD's origin and its sender's LID. `ignore` has the key checks to skip.
    MadIfc<'a> { port: u8, mad: &'a [u8; MAD_SIZE], source: Option<(MadSource, u16)>, ignore: u8 }
        = MAD_IFC on port -> Bytes<MAD_SIZE>, |c, inbox| {
        inbox.bytes(c.mad)?;
        match &c.source {
            Some((source, lid)) => {
                inbox.put(source)?;
                let modifier = (u32::from(*lid) << 16) | u32::from(c.port);
                Args::new(0, modifier, c.ignore | cmd::MAD_IFC_EXTENDED)
            }
            // With no sender there is nowhere to send a trap about a key.
            None => Args::new(0, c.port, cmd::MAD_IFC_IGNORE_MKEY | cmd::MAD_IFC_IGNORE_BKEY),
        }
    };
}

// The MPT.
commands! {
    Sw2HwMpt<L> { index: u32, entry: L } = SW2HW_MPT -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.entry, c.index)?
    };
    Hw2SwMpt { index: u32 } = HW2SW_MPT -> Done, |c, _| { Args::new(0, c.index, NO_CONTEXT) };
}

// EQs, CQs and SRQs.
commands! {
    Sw2HwEq<L> { eqn: u32, context: L } = SW2HW_EQ -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.context, c.eqn)?
    };
    MapEq { eqn: u32, events: u64 } = MAP_EQ -> Done, |c, _| { Args::new(c.events, c.eqn, 0) };
    UnmapEq { eqn: u32, events: u64 } = MAP_EQ [Logged] -> Done, |c, _| {
        Args::new(c.events, c.eqn | cmd::MAP_EQ_UNMAP, 0)
    };
    Sw2HwCq<L> { cqn: u32, context: L } = SW2HW_CQ -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.context, c.cqn)?
    };
    ModifyCq<L> { cqn: u32, context: L, what: u8 } = RESIZE_CQ -> Done, |c, inbox| {
        inbox.put(&c.context)?;
        Args::new(0, c.cqn, c.what)
    };
    Sw2HwSrq<L> { srqn: u32, context: L } = SW2HW_SRQ -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.context, c.srqn)?
    };
    QuerySrq<L> { srqn: u32, reply: PhantomData<L> } = QUERY_SRQ -> L, |c, _| { Args::about(c.srqn) };
    ArmSrq { srqn: u32, limit: u32 } = ARM_SRQ -> Done, |c, _| { Args::new(c.limit.into(), c.srqn, 0) };
}

/// Takes queue `number` back from the card, with the command `OPCODE`.
pub(crate) struct Hw2Sw<const OPCODE: u16> {
    number: u32,
    with_context: bool,
}

pub(crate) type Hw2SwEq = Hw2Sw<{ Opcode::HW2SW_EQ.0 }>;
pub(crate) type Hw2SwCq = Hw2Sw<{ Opcode::HW2SW_CQ.0 }>;
pub(crate) type Hw2SwSrq = Hw2Sw<{ Opcode::HW2SW_SRQ.0 }>;

impl<const OPCODE: u16> Hw2Sw<OPCODE> {
    /// Gives the card queue `number` with the command `give`, until the result is dropped.
    pub(super) fn lend<F: IcmFamily>(
        hw: &F,
        number: u32,
        give: &impl Command,
    ) -> Result<Loan<Self>> {
        let with_context = F::READS_CONTEXTS_BACK;
        Loan::give(
            &hw.hca().engine,
            give,
            Self {
                number,
                with_context,
            },
        )
    }
}

impl<const OPCODE: u16> Command for Hw2Sw<OPCODE> {
    type Reply = Done;

    fn opcode(&self) -> Code {
        Opcode(OPCODE).into()
    }

    fn input(&self, _: &mut Inbox<'_>) -> Result<Args> {
        let op_modifier = if self.with_context { 0 } else { NO_CONTEXT };
        Ok(Args::new(0, self.number, op_modifier))
    }

    fn reply_size(&self) -> usize {
        usize::from(self.with_context) * MAX_QUEUE_CONTEXT_SIZE
    }
}

// QPs and multicast.
commands! {
    ResetQp { qpn: u32, op_modifier: u8 } = TO_RST_QP -> Done, |c, _| {
        Args::new(0, c.qpn, c.op_modifier)
    };
    QueryQp { qpn: u32 } = QUERY_QP -> Bytes<QUERY_QP_SIZE>, |c, _| { Args::about(c.qpn) };
    /// Says where a `kind` of special QPs starts. QPN 0 takes that back.
    ConfSpecialQp { qpn: u32, kind: u8 } = CONF_SPECIAL_QP [Logged] -> Done, |c, _| {
        Args::new(0, c.qpn, c.kind)
    };
    MgidHash<'a> { gid: &'a [u8; 16] } = MGID_HASH -> Done, |c, inbox| {
        inbox.bytes(c.gid)?;
        Args::default()
    };
    /// Its reply is an [`Mgm`], and then the members.
    ReadMgm { index: u32 } = READ_MGM -> Bytes<MAX_MGM_SIZE>, |c, _| { Args::about(c.index) };
    WriteMgm<'a> { index: u32, header: Mgm, members: &'a [cmd::MgmMember] } = WRITE_MGM -> Done, |c, inbox| {
        inbox.put(&c.header)?;
        c.members.iter().try_for_each(|member| inbox.put(member))?;
        Args::about(c.index)
    };
}

/// Any transition of a QP but that to reset.
pub(crate) struct ModifyQp<L> {
    pub(crate) opcode: Opcode,
    pub(crate) qpn: u32,
    pub(crate) notify_drained: bool,
    pub(crate) options: QpOptions,
    pub(crate) context: L,
}

impl<L: Layout> Command for ModifyQp<L> {
    type Reply = Done;

    fn opcode(&self) -> Code {
        self.opcode.into()
    }

    fn input(&self, inbox: &mut Inbox<'_>) -> Result<Args> {
        let event = u32::from(self.notify_drained) * cmd::SQD_EVENT;
        inbox.put(&self.options)?;
        Args::with_mailbox(inbox, &self.context, self.qpn | event)
    }
}
