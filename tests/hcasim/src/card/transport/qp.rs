// SPDX-License-Identifier: GPL-2.0

//! Owns a QP's state and attributes.

mod context;

pub use context::{Attributes, Context, Path, Tagging};

use super::{receive_queue::ReceiveQueue, send_queue::SendQueue, Requester, Responder};
use crate::card::function::protection::Owner;
use prm::{
    connectx::RssContext,
    qp::{QpState, Service},
};
use std::time::Instant;

/// What a QP is for, where its transport does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Plain,
    /// A ConnectX QP that carries Ethernet frames: a ring of the kernel's, or a raw packet QP.
    Ring { kernel: bool },
    /// This and those that follow are mlx5's. A UD QP whose WQEs have an Ethernet segment.
    Ipoib,
    /// QP0 or QP1, by that number. It sends as a UD QP does.
    Special(u32),
    /// It only executes UMRs.
    Umr,
    /// An SQ of an Ethernet port.
    Ethernet { allow_swp: bool },
    /// An SQ with no TIS, which only executes NOPs.
    Unattached,
}

impl Role {
    pub fn is_sq(self) -> bool {
        matches!(self, Self::Ethernet { .. } | Self::Unattached)
    }

    /// Whether it takes InfiniBand or RoCE packets.
    pub fn receives(self) -> bool {
        !self.is_sq() && !matches!(self, Self::Umr | Self::Ring { .. })
    }
}

/// The fault that stops a send queue.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stall {
    #[default]
    None,
    Set,
    /// It has held up a WQE, and has been counted.
    Struck,
}

#[derive(Default)]
pub struct Qp {
    pub qpn: u32,
    pub state: QpState,
    pub attributes: Attributes,
    /// What RST2INIT_QP gave.
    pub context: Option<Context>,
    pub rss: Option<RssContext>,
    pub stall: Stall,
    pub sends: Option<SendQueue>,
    pub receives: Option<ReceiveQueue>,
    pub requester: Requester,
    pub responder: Responder,
    /// Send an event once the send queue has drained.
    pub report_drained: bool,
    /// It is in the transport's list of QPs that have work.
    pub runnable: bool,
    /// The time of its entry among the transport's timers.
    pub timer: Option<Instant>,
}

impl Qp {
    pub fn owner(&self) -> Owner {
        Owner {
            pd: self.attributes.pd,
            qpn: self.qpn,
            privileged: self.attributes.reserved_lkey,
        }
    }

    pub fn is_reliable(&self) -> bool {
        [Service::RC, Service::XRC].contains(&self.attributes.service)
    }

    /// The path MTU in bytes.
    pub fn mtu(&self) -> u64 {
        128 << self.attributes.mtu.clamp(1, 5)
    }
}
