// SPDX-License-Identifier: GPL-2.0

//! Port management events, in which a ConnectX tells what the subnet manager has changed.

use crate::hca::Hca;
use kernel::{prelude::*, sync::atomic::Relaxed};
use prm::{
    event::{Eqe, PortInfoEvent, PortManagement, SlToVlEvent},
    Layout,
};
use rdma::event::PortEvent;

/// Passes an event on to the core. It fails if the event names no port of ours.
pub(super) fn dispatch(hca: &Hca, eqe: &Eqe) -> Result {
    let info = PortInfoEvent::decode(&eqe.data);
    let port = hca.port(info.port)?;
    port.changed();
    let raise = |event, happened: bool| {
        if happened {
            hca.card.listeners.device.port_event(info.port, event);
        }
    };
    match PortManagement(eqe.subtype) {
        PortManagement::PORT_INFO => {
            let had_manager = port.has_manager.load(Relaxed);
            // mlx4 believes the LID only with this flag.
            if info.sm_lid_changed {
                port.has_manager.store(info.sm_lid != 0, Relaxed);
            }
            if info.client_reregister {
                hca.doubt_lanes(info.port);
            }
            raise(PortEvent::ClientReregister, info.client_reregister);
            raise(PortEvent::LidChange, info.lid_changed);
            raise(PortEvent::GidChange, info.gid_prefix_changed);
            raise(
                PortEvent::SmChange,
                had_manager && (info.sm_lid_changed || info.sm_sl_changed),
            );
        }
        PortManagement::PKEY_TABLE => raise(PortEvent::PkeyChange, true),
        PortManagement::GUID_INFO => raise(PortEvent::GidChange, true),
        PortManagement::SL_TO_VL if hca.limits.has_sl_to_vl_events => {
            let table = SlToVlEvent::decode(&eqe.data).table;
            port.lanes.store(u64::from_be_bytes(table), Relaxed);
        }
        _ => {}
    }
    Ok(())
}
