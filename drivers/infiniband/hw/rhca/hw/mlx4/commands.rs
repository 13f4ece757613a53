// SPDX-License-Identifier: GPL-2.0

//! ConnectX's dialect of the HCR, and the firmware commands that only it has.

use crate::{
    cmd::{commands, Args, Boxed, Done},
    icm::hcr::Dialect,
    prelude::*,
};
use prm::{
    cmd::{Opcode, Status, MAILBOX_SIZE},
    connectx as layout,
    mad::Class,
};

/// The modifier of SET_NODE that sets the node's description.
const SET_DESCRIPTION: u32 = 1;

commands! {
    QueryHca {} = QUERY_HCA -> layout::InitHca;
    ModStatCfg { config: layout::ModStatCfg } = MOD_STAT_CFG -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.config, 0u32)?
    };
    QueryPort { port: u8 } = QUERY_PORT on port -> layout::QueryPort, |c, _| { Args::about(c.port) };
    InitPort { port: u8 } = INIT_IB on port -> Done, |c, _| { Args::about(c.port) };
    /// Its reply says what the port's cable leads to.
    SensePort { port: u8 } = SENSE_PORT on port -> Done, |c, _| { Args::about(c.port) };
    /// `modifier` is the number of a counter set, perhaps with [`layout::COUNTER_SET_CLEAR`].
    QueryCounterSet { modifier: u32 } = QUERY_IF_STAT -> layout::CounterSet, |c, _| {
        Args::about(c.modifier)
    };
    SetConfig { config: layout::ConfigDev } = CONFIG_DEV -> Done, |c, inbox| {
        inbox.put(&c.config)?;
        Args::new(0, 0u32, layout::CONFIG_DEV_SET)
    };
    /// Port 0 stands for the whole card.
    DiagRprt { port: u8 } = DIAG_RPRT on port -> layout::Diagnostics, |c, _| {
        Args::new(0, c.port, layout::TRANSPORT_ERRORS)
    };
    /// Its reply is a [`layout::MadDemux`] for subnet management, and whatever follows that.
    QueryMadDemux {} = MAD_DEMUX -> Boxed<MAILBOX_SIZE>, |_c, _| {
        Args::new(0, Class::SUBNET.0, layout::MAD_DEMUX_RESTRICTIONS)
    };
    ConfigMadDemux<'a> { masks: &'a [u8] } = MAD_DEMUX -> Done, |c, inbox| {
        inbox.bytes(c.masks)?;
        Args::new(0, Class::SUBNET.0, layout::MAD_DEMUX_CONFIGURE)
    };
    SetNode<'a> { description: &'a [u8] } = SET_NODE -> Done, |c, inbox| {
        inbox.bytes(c.description)?;
        Args::about(SET_DESCRIPTION)
    };
    SyncTpt {} = SYNC_TPT -> Done;
}

pub(super) struct ConnectxHcr;

impl Dialect for ConnectxHcr {
    const HAS_TOGGLE: bool = true;

    fn errno(status: Status) -> Error {
        match status {
            Status::BAD_PKT => EINVAL,
            Status::ICM_ERROR => ENFILE,
            Status::MULTI_FUNC_REQ => EACCES,
            _ => EIO,
        }
    }

    fn name(opcode: Opcode) -> Option<&'static str> {
        opcode.connectx_name().or(opcode.name())
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_mlx4_status)]
mod tests {
    use super::*;

    #[test]
    fn each_status_has_the_errno_of_mlx4() {
        for status in 1..=u8::MAX {
            let wanted = match status {
                0x02 => EPERM,
                0x03 | 0x10 | 0x30 => EINVAL,
                0x04 => ENXIO,
                0x05 | 0x09 | 0x0a => EBADF,
                0x06 | 0x21 => EBUSY,
                0x08 | 0x40 => ENOMEM,
                0x0b | 0x20 => EFAULT,
                0x0c => ENFILE,
                0x22 => EAGAIN,
                0x50 => EACCES,
                _ => EIO,
            };
            assert_eq!(
                crate::icm::hcr::errno::<ConnectxHcr>(Status(status).into()),
                wanted
            );
        }
    }
}
