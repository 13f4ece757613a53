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
    /// MAP_FA, MAP_ICM_AUX or MAP_ICM.
    Map<'a> { opcode: Opcode, entries: &'a [MapEntry] } = (opcode) -> Done, |c, inbox| {
        c.entries.iter().try_for_each(|entry| inbox.put(entry))?;
        Args::about(u32::try_from(c.entries.len())?)
    };
    UnmapFa {} = UNMAP_FA -> Done;
    UnmapIcmAux {} = UNMAP_ICM_AUX -> Done;
    UnmapIcm { address: u64, pages: u32 } = UNMAP_ICM -> Done, |c, _| {
        Args::new(c.address, c.pages, 0)
    };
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
    /// SW2HW_EQ, SW2HW_CQ or SW2HW_SRQ.
    Sw2Hw<L> { opcode: Opcode, number: u32, context: L } = (opcode) -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.context, c.number)?
    };
    MapEq { eqn: u32, events: u64 } = MAP_EQ -> Done, |c, _| { Args::new(c.events, c.eqn, 0) };
    UnmapEq { eqn: u32, events: u64 } = MAP_EQ [Logged] -> Done, |c, _| {
        Args::new(c.events, c.eqn | cmd::MAP_EQ_UNMAP, 0)
    };

    ModifyCq<L> { cqn: u32, context: L, what: u8 } = RESIZE_CQ -> Done, |c, inbox| {
        inbox.put(&c.context)?;
        Args::new(0, c.cqn, c.what)
    };

    QuerySrq<L> { srqn: u32, reply: PhantomData<L> } = QUERY_SRQ -> L, |c, _| { Args::about(c.srqn) };
    ArmSrq { srqn: u32, limit: u32 } = ARM_SRQ -> Done, |c, _| { Args::new(c.limit.into(), c.srqn, 0) };
}

/// HW2SW_EQ, HW2SW_CQ or HW2SW_SRQ.
pub(super) struct Hw2Sw {
    opcode: Opcode,
    number: u32,
    with_context: bool,
}

/// The commands that give the card one kind of queue, and that take it back.
type Handover = (Opcode, Opcode);
pub(super) const EQ: Handover = (Opcode::SW2HW_EQ, Opcode::HW2SW_EQ);
pub(super) const CQ: Handover = (Opcode::SW2HW_CQ, Opcode::HW2SW_CQ);
pub(super) const SRQ: Handover = (Opcode::SW2HW_SRQ, Opcode::HW2SW_SRQ);

/// Gives the card the `context` of queue `number`, until the result is dropped.
pub(super) fn lend<F: IcmFamily>(
    hw: &F,
    (opcode, take_back): Handover,
    number: u32,
    context: impl Layout,
) -> Result<Loan<Hw2Sw>> {
    let reclaim = Hw2Sw {
        opcode: take_back,
        number,
        with_context: F::READS_CONTEXTS_BACK,
    };
    let give = Sw2Hw {
        opcode,
        number,
        context,
    };
    Loan::give(&hw.hca().engine, &give, reclaim)
}

impl Command for Hw2Sw {
    type Reply = Done;

    fn opcode(&self) -> Code {
        self.opcode.into()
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
    /// Any transition of a QP but that to reset.
    ModifyQp<L> { opcode: Opcode, qpn: u32, notify_drained: bool, options: QpOptions, context: L }
        = (opcode) -> Done, |c, inbox| {
        inbox.put(&c.options)?;
        Args::with_mailbox(inbox, &c.context, c.qpn | (u32::from(c.notify_drained) * cmd::SQD_EVENT))?
    };
    ResetQp { qpn: u32, op_modifier: u8 } = TO_RST_QP -> Done, |c, _| {
        Args::new(0, c.qpn, c.op_modifier)
    };
    QueryQp { qpn: u32 } = QUERY_QP -> Bytes<QUERY_QP_SIZE>, |c, _| { Args::about(c.qpn) };
    /// Says where a `kind` of special QPs starts. QPN 0 takes that back.
    ConfSpecialQp { qpn: u32, kind: u8 } = CONF_SPECIAL_QP [Logged] -> Done, |c, _| {
        Args::new(0, c.qpn, c.kind)
    };
    MgidHash<'a> { gid: &'a [u8; 16], protocol: u8 } = MGID_HASH -> Done, |c, inbox| {
        inbox.bytes(c.gid)?;
        Args::new(0, 0u32, c.protocol)
    };
    /// Its reply is an [`Mgm`], and then the members.
    ReadMgm { index: u32 } = READ_MGM -> Bytes<MAX_MGM_SIZE>, |c, _| { Args::about(c.index) };
    WriteMgm<'a> { index: u32, header: Mgm, members: &'a [cmd::MgmMember] } = WRITE_MGM -> Done, |c, inbox| {
        inbox.put(&c.header)?;
        c.members.iter().try_for_each(|member| inbox.put(member))?;
        Args::about(c.index)
    };
}
