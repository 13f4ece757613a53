// SPDX-License-Identifier: GPL-2.0

//! Ports that can run either InfiniBand or Ethernet, which Mellanox calls Virtual Protocol
//! Interconnect (VPI).

use crate::prelude::*;

/// The most ports of a card.
pub(crate) const MAX_PORTS: usize = 2;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PortType {
    #[default]
    InfiniBand,
    Ethernet,
}

/// What a port runs, and why.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct PortChoice {
    pub(crate) runs: PortType,
    /// What it should run; `None` for whatever its cable leads to.
    pub(crate) asked: Option<PortType>,
}

/// The choices of port 1 and port 2.
pub(crate) type PortChoices = [PortChoice; MAX_PORTS];

/// A card whose ports have types. Ports are numbered from 1.
pub(crate) trait Vpi {
    /// For each port, the file in the PCI device's sysfs folder that has its type.
    fn type_files(&self) -> &'static [&'static CStr];

    /// Gives the ports their types before anything uses them: those that they had `before` a restart,
    /// or else the defaults.
    fn choose_types(&self, before: Option<PortChoices>) -> PortChoices;

    /// Fails, and logs why, if this cannot be `asked` of `port`.
    fn check_offered(&self, port: u8, asked: Option<PortType>) -> Result;

    /// Senses the ports that follow their cables, and returns `choices` with what those should run.
    fn sense_types(&self, choices: PortChoices) -> PortChoices;

    /// As [`Self::sense_types`], and each other port should run what has been asked of it. Fails if the
    /// card cannot mix those types.
    fn resolve(&self, choices: PortChoices) -> Result<PortChoices>;

    /// Has the ports run other types. The card has no client meanwhile.
    fn switch_types(&self, choices: &PortChoices) -> Result;
}
