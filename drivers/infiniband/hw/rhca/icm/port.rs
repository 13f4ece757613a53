// SPDX-License-Identifier: GPL-2.0

//! InfiniBand ports, and queries of their subnet management agents.

use super::{
    commands::{CloseIb, MadIfc},
    IcmFamily,
};
use crate::{
    cmd::{Engine, Loan},
    prelude::*,
};
use prm::mad::{Smp, SmpData, SubnetAttribute};

/// The part of a family that runs InfiniBand ports. They are numbered from 1.
pub(crate) trait PortOps: IcmFamily {
    /// The vendor's own port attributes, which a dump has too.
    const VENDOR_PORT_ATTRIBUTES: &'static [SubnetAttribute];

    /// Lets the link come up, until the result is dropped.
    fn open_port(&self, port: u8) -> Result<Loan<CloseIb>>;

    fn set_port(&self, port: u8, capability_mask: u32, reset_qkey_violations: bool) -> Result;
}

/// Reads an attribute from a port's agent. The port need not be open.
pub(crate) fn query_attribute(
    engine: &Engine,
    port: u8,
    attribute: SubnetAttribute,
    modifier: u32,
) -> Result<SmpData> {
    let mad = Smp::get(attribute, modifier).encode();
    let reply = engine.run(&MadIfc {
        port,
        mad: &mad,
        source: None,
        ignore: 0,
    })?;
    Ok(Smp::decode(&reply.0).data)
}
