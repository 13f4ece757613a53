// SPDX-License-Identifier: GPL-2.0

//! A small subnet manager, and tests of the switch and the management agents.

use super::{
    host::{Host, OUTBOX},
    queues::{pair, RC},
};
use crate::{fabric::Options, packet::Packet, subnet::Effects};
use prm::{
    cmd::Opcode,
    event::{EventType, PortInfoEvent, TableEvent},
    infinihost::InitIb,
    mad::*,
    wqe::{RemoteSegment, SendOpcode, Syndrome},
    Layout,
};
use std::time::Duration;

pub fn smp(class: Class, attribute: u16, modifier: u32, set: Option<[u8; 64]>) -> Smp {
    let method = if set.is_some() {
        Method::SET
    } else {
        Method::GET
    };
    let header = MadHeader {
        base_version: 1,
        class,
        class_version: 1,
        method,
        attribute,
        modifier,
        ..Default::default()
    };
    Smp {
        header,
        data: set.unwrap_or([0; 64]),
        ..Default::default()
    }
}

impl Host {
    fn ask_card(&mut self, request: Smp) -> Smp {
        self.must(Opcode::MAD_IFC, 1, &request.encode());
        self.get(OUTBOX)
    }

    /// Sends a directed-route SMP into the switch's first port.
    fn ask_switch(
        &mut self,
        attribute: SubnetAttribute,
        modifier: u32,
        set: Option<[u8; 64]>,
    ) -> Smp {
        let mut request = smp(Class::SUBNET_DIRECTED, attribute.0, modifier, set);
        (request.header.hop_pointer, request.header.hop_count) = (1, 1);
        let mut effects = Effects::default();
        self.fabric.subnet.switch(0).receive(
            1,
            Packet::management(0, PERMISSIVE_LID, PERMISSIVE_LID, &request.encode()),
            &mut effects,
        );
        let (port, reply, _) = effects.packets.pop().unwrap();
        assert_eq!(port, 1);
        Smp::decode(&reply.payload)
    }

    fn set_port(&mut self, info: PortInfo) -> MadStatus {
        self.ask_card(smp(
            Class::SUBNET,
            SubnetAttribute::PORT_INFO.0,
            1,
            Some(info.encode()),
        ))
        .header
        .status
    }

    fn init_port(&mut self) {
        self.must(
            Opcode::INIT_IB,
            1,
            &InitIb {
                mtu_cap: 4,
                vl_cap: 1,
                ..Default::default()
            }
            .encode(),
        );
    }

    /// Gives the first ports of two cards LIDs 1 and 2, and makes them Active.
    pub fn configure_subnet(&mut self) {
        let mut table = [0xff; 64];
        let second = self.card().profile().ports() + 1;
        for (at, port) in [(0, 1), (1, second)] {
            self.at = at;
            self.init_port();
            table[at + 1] = port;
            for state in [PortState::ARMED, PortState::ACTIVE] {
                let info = PortInfo {
                    state,
                    lid: at as u16 + 1,
                    neighbor_mtu: 4,
                    ..Default::default()
                };
                assert_eq!(self.set_port(info), MadStatus::OK);
                self.ask_switch(SubnetAttribute::PORT_INFO, port.into(), Some(info.encode()));
            }
            self.events();
        }
        self.ask_switch(SubnetAttribute::LINEAR_FORWARDING, 0, Some(table));
        self.set_linear_top(2);
    }

    fn set_linear_top(&mut self, linear_top: u16) {
        self.ask_switch(
            SubnetAttribute::SWITCH_INFO,
            0,
            Some(
                SwitchInfo {
                    linear_top,
                    ..Default::default()
                }
                .encode(),
            ),
        );
    }

    fn port_info(&mut self) -> PortInfo {
        PortInfo::decode(
            &self
                .ask_card(smp(Class::SUBNET, SubnetAttribute::PORT_INFO.0, 1, None))
                .data,
        )
    }

    fn counters(&mut self, clear: bool) -> PortCountersExtended {
        let mut data = [0; 64];
        PortCounters {
            port: 1,
            select: 0xff,
            ..Default::default()
        }
        .encode_into(&mut data);
        let mut request = smp(
            Class::PERFORMANCE,
            PerformanceAttribute::PORT_COUNTERS_EXTENDED.0,
            0,
            Some(data),
        );
        request.header.method = if clear { Method::SET } else { Method::GET };
        Layout::decode(&self.ask_card(request).encode()[PMA_DATA..])
    }
}

#[test]
fn a_port_goes_through_its_states_in_order() {
    let mut host = Host::open("sinai");
    assert_eq!(host.port_info().state, PortState::DOWN);
    host.init_port();
    assert_eq!(host.port_info().state, PortState::INIT);
    let far = PortInfo::decode(&host.ask_switch(SubnetAttribute::PORT_INFO, 1, None).data);
    assert_eq!((far.mtu_cap, far.neighbor_mtu), (5, 4));
    let to = |state| PortInfo {
        state,
        ..Default::default()
    };
    assert_eq!(host.set_port(to(PortState::ACTIVE)), MadStatus::BAD_VALUE);
    assert_eq!(host.set_port(to(PortState::ARMED)), MadStatus::OK);
    assert_eq!(host.set_port(to(PortState::ACTIVE)), MadStatus::OK);
    assert_eq!(host.event_kinds(), [EventType::PORT_CHANGE]);

    host.fabric.set_cable(0, 1, false).unwrap();
    assert_eq!(host.events()[0].subtype, prm::event::PORT_DOWN);
    assert_eq!(host.port_info().state, PortState::DOWN);
    host.fabric.set_cable(0, 1, true).unwrap();
    assert_eq!(host.port_info().state, PortState::INIT);
    assert!(host.fabric.set_cable(0, 2, true).is_err());
}

#[test]
fn a_wrong_mkey_is_counted_and_not_answered() {
    let mut host = Host::open("sinai");
    host.set_port(PortInfo {
        mkey: 5,
        ..Default::default()
    });
    let set = smp(
        Class::SUBNET,
        SubnetAttribute::PORT_INFO.0,
        1,
        Some([0; 64]),
    );
    assert_eq!(
        host.command(Opcode::MAD_IFC, 1, &set.encode()),
        prm::cmd::Status::BAD_PKT
    );
    assert_eq!(host.port_info().mkey_violations, 1);
}

#[test]
fn the_switch_answers_by_the_way_that_the_request_came() {
    let mut host = Host::open("sinai");
    host.init_port();
    let reply = host.ask_switch(SubnetAttribute::NODE_INFO, 0, None);
    assert!(reply.header.returning);
    let node = NodeInfo::decode(&reply.data);
    assert_eq!((node.node_type, node.local_port, node.num_ports), (2, 1, 8));
    assert_eq!(
        host.ask_switch(SubnetAttribute::PORT_INFO, 9, None)
            .header
            .status,
        MadStatus::BAD_VALUE
    );
}

#[test]
fn a_packet_goes_only_where_the_tables_send_it() {
    let (mut host, mut a, _) = pair("connectx3", RC, &Options::default());
    host.set_linear_top(1);
    a.send(
        &mut host,
        SendOpcode::RDMA_WRITE,
        &RemoteSegment::default().encode(),
    );
    host.run_for(Duration::from_secs(1));
    assert_eq!(a.poll(&mut host), [Err(Syndrome::RETRY_EXCEEDED)]);
    assert_eq!(host.stats().packets.sent, 8);
    assert_eq!(host.fabric.stats()[1].packets.received, 0);
}

#[test]
fn a_wrong_pkey_is_counted() {
    let (mut host, mut a, b) = pair("sinai", RC, &Options::default());
    host.at = b.card;
    host.ask_card(smp(
        Class::SUBNET,
        SubnetAttribute::PKEY_TABLE.0,
        0,
        Some([0x81; 64]),
    ));
    a.send(
        &mut host,
        SendOpcode::RDMA_WRITE,
        &RemoteSegment::default().encode(),
    );
    host.settle();
    host.at = b.card;
    assert_eq!(host.port_info().pkey_violations, 1);
    assert_eq!(a.poll(&mut host), []);
}

#[test]
fn counters_count_the_words_on_the_wire() {
    let (mut host, mut a, mut b) = pair("connectx3", RC, &Options::default());
    let buffer = host.alloc(512);
    b.receive(&mut host, &b.entry(buffer, 512));
    a.send(&mut host, SendOpcode::SEND, &a.entry(buffer, 300));
    host.settle();
    // Two packets of LRH, BTH and ICRC around 300 bytes, and an ACK.
    let counters = host.counters(false);
    assert_eq!(
        (counters.transmit_packets, counters.transmit_words),
        (2, (2 * 24 + 300) / 4)
    );
    assert_eq!(
        (counters.receive_packets, counters.receive_words),
        (1, 28 / 4)
    );
    assert_eq!(host.counters(true).transmit_words, 0);
}

#[test]
fn class_port_info_keeps_its_two_fields_apart() {
    let word = |capability_mask2, response_time| {
        let info = ClassPortInfo {
            capability_mask2,
            response_time,
            ..Default::default()
        };
        (
            u32::from_be_bytes(info.encode()[4..8].try_into().unwrap()),
            info.overflow(),
        )
    };
    assert_eq!(word((1 << 27) - 1, 0), (0xffff_ffe0, None));
    assert_eq!(word(0, 31), (0x1f, None));
    assert_eq!(word(1 << 27, 18), (18, Some("capability_mask2")));
    assert_eq!(word(2, 32), (0x40, Some("response_time")));
}

#[test]
fn a_connectx3_reports_what_the_subnet_manager_changes() {
    let mut host = Host::open("connectx3");
    let info = PortInfo {
        lid: 9,
        gid_prefix: crate::agent::DEFAULT_PREFIX,
        ..Default::default()
    };
    host.set_port(info);
    host.set_port(info);
    host.set_port(PortInfo {
        client_reregister: true,
        ..info
    });
    let changes = host
        .events()
        .into_iter()
        .map(|event| PortInfoEvent::decode(&event.data));
    let changes = changes.map(|change| (change.lid, change.lid_changed, change.client_reregister));
    assert_eq!(
        Vec::from_iter(changes),
        [(9, true, false), (9, false, true)]
    );

    let mut pkeys = [0; 64];
    pkeys[5] = 1;
    host.ask_card(smp(
        Class::SUBNET,
        SubnetAttribute::PKEY_TABLE.0,
        1,
        Some(pkeys),
    ));
    assert_eq!(
        TableEvent::decode(&host.events()[0].data),
        TableEvent {
            port: 1,
            block: 1,
            changed: 4
        }
    );
}

#[test]
fn an_sl_that_maps_to_vl15_carries_no_data() {
    let (mut host, mut a, _) = pair("sinai", RC, &Options::default());
    host.ask_switch(SubnetAttribute::SL_TO_VL, 0x0102, Some([0xff; 64]));
    a.send(
        &mut host,
        SendOpcode::RDMA_WRITE,
        &RemoteSegment::default().encode(),
    );
    host.run_for(Duration::from_secs(1));
    assert_eq!(a.poll(&mut host), [Err(Syndrome::RETRY_EXCEEDED)]);
}

#[test]
fn the_performance_agent_reports_the_profiles_capabilities() {
    let mut host = Host::open("connectx3");
    host.card().profile_mut().pma_capability_mask2 = (1 << 27) - 1;
    let request = smp(
        Class::PERFORMANCE,
        PerformanceAttribute::CLASS_PORT_INFO.0,
        0,
        None,
    );
    let reply = host.ask_card(request).encode();
    assert_eq!(reply[PMA_DATA..][..8], [1, 1, 2, 0, 0xff, 0xff, 0xff, 0xf2]);
}

#[test]
fn firmware_leaves_the_direction_bit_to_the_driver() {
    // The C drivers take a reply that has it for a failure, and raise no event.
    let request = smp(
        Class::SUBNET_DIRECTED,
        SubnetAttribute::NODE_INFO.0,
        0,
        None,
    );
    let reply = Host::open("sinai").ask_card(request).header;
    assert_eq!((reply.status, reply.returning), (MadStatus::OK, false));
}
