// SPDX-License-Identifier: GPL-2.0

//! Tests of subnets with many switches: forwarding, loops, the places of cards, and aimed faults.

use super::{
    host::Host,
    queues::{pair, RC},
    seeded,
    topology::{shapes, torus, tree, SAMPLE},
};
use crate::{
    control,
    fabric::{Fabric, Next, Options, Target},
    packet::{Packet, FIRST_MULTICAST_LID},
    profile::Profile,
    subnet::{
        manager::{lid_of, Manager, OWN_LID},
        Degradation,
    },
    topology::{End, Kind, Rate, Speed, Topology, Width},
};
use prm::{
    mad::*,
    wqe::{RemoteSegment, SendOpcode, Syndrome},
    Layout,
};
use proptest::prelude::*;
use std::{
    fs,
    time::{Duration, Instant},
};

impl Manager {
    fn up(topology: Topology) -> Self {
        let mut manager = Self::new(topology).unwrap();
        manager.sweep().unwrap();
        manager
    }

    fn end(&self, name: &str, port: u8) -> End {
        let node = self.subnet.topology.find(name).unwrap();
        End { node, port }
    }

    fn link(&self, name: &str, port: u8) -> usize {
        self.subnet.find_link(self.end(name, port)).unwrap()
    }

    fn index(&self, name: &str) -> usize {
        let guid = self.subnet.topology.nodes[self.end(name, 0).node].guid;
        let mut found = self.found.iter();
        found
            .position(|found| found.info.node_guid == guid)
            .unwrap()
    }

    fn lid(&self, name: &str) -> u16 {
        lid_of(self.index(name))
    }

    fn ask_node(
        &mut self,
        name: &str,
        attribute: SubnetAttribute,
        modifier: u32,
        set: Option<[u8; 64]>,
    ) -> [u8; 64] {
        let path = self.found[self.index(name)].path.clone();
        self.ask(&path, attribute, modifier, set).unwrap()
    }

    fn port_info(&mut self, name: &str, port: u8) -> PortInfo {
        PortInfo::decode(&self.ask_node(name, SubnetAttribute::PORT_INFO, port.into(), None))
    }

    fn answers(&mut self, name: &str) -> bool {
        self.counters(self.lid(name), 1, 0).is_some()
    }

    fn degrade(&mut self, name: &str, port: u8, change: Option<Degradation>) {
        let link = self.link(name, port);
        self.subnet.degrade(link, change, &mut self.own).unwrap();
    }

    /// A counter of each of the ports of the nodes of a `kind`.
    fn counts(&mut self, kind: Kind, counter: &str) -> Vec<u64> {
        let mut nodes = Vec::from_iter(0..self.subnet.topology.nodes.len());
        nodes.retain(|&node| self.subnet.topology.nodes[node].kind == kind);
        let ports = nodes.into_iter();
        let ports = ports.flat_map(|node| self.subnet.report(node, &mut self.own));
        ports.map(|port| port.counters[counter]).collect()
    }

    fn wait(&mut self, milliseconds: u64) {
        self.subnet.now += Duration::from_millis(milliseconds);
        self.subnet.run(&mut self.own);
    }

    /// The LIDs of the switches whose traps about links have come.
    fn traps(&mut self) -> Vec<u16> {
        self.wait(0);
        let traps = self.own.inbox.drain(..);
        let traps = traps.map(|packet| Notice::decode(&Smp::decode(&packet.payload).data));
        let traps = traps.filter(|notice| notice.trap == 128);
        traps.map(|notice| notice.issuer_lid).collect()
    }

    /// Sends a packet to the first multicast LID, for which each switch has the `mask`. Gives how
    /// many copies each passive host got.
    fn multicast(&mut self, mask: impl Fn(&str) -> u16) -> Vec<u64> {
        for node in self.subnet.topology.nodes.clone() {
            if node.kind == Kind::Switch {
                let (mut block, name) = ([0; 64], &node.description);
                block[..2].copy_from_slice(&mask(name).to_be_bytes());
                self.ask_node(name, SubnetAttribute::MULTICAST_FORWARDING, 0, Some(block));
            }
        }
        let before = self.counts(Kind::Host, "PortRcvPkts");
        let packet = Packet::management(2, OWN_LID, FIRST_MULTICAST_LID, &[0; 8]);
        assert_eq!(self.exchange(packet), None);
        let after = self.counts(Kind::Host, "PortRcvPkts");
        (1..after.len()).map(|i| after[i] - before[i]).collect()
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_sweep_finds_the_topology_and_each_lid_answers(topology in shapes()) {
        let mut manager = Manager::up(topology.clone());
        prop_assert_eq!(manager.found.len(), topology.lids());
        for link in &topology.links {
            let [a, b] = link.ends.map(|end| manager.index(&topology.nodes[end.node].description));
            prop_assert!(manager.found[a].peers.contains(&(link.ends[0].port, b)));
        }
        for index in 1..topology.lids() {
            prop_assert!(manager.counters(lid_of(index), 1, 0).is_some(), "{}", index);
        }
        prop_assert_eq!(manager.subnet.next(), Next::Idle);
    }

    #[test]
    fn no_management_packet_hangs_the_subnet(seed: u64) {
        let mut manager = Manager::up(torus("2x3", 1).unwrap());
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..500 {
            let attribute = random.choice(SubnetAttribute::ALL).unwrap();
            let mut smp = Smp::get(*attribute, random.u32(..) >> random.u32(..32));
            smp.data.fill_with(|| random.u8(..6));
            smp.initial_path.fill_with(|| random.u8(..7));
            smp.return_path.fill_with(|| random.u8(..7));
            smp.dr_slid = random.u16(..14);
            let header = &mut smp.header;
            (header.class.0, header.method.0) = ([1, 4, 0x81][random.usize(..3)], random.u8(1..3));
            (header.hop_pointer, header.hop_count) = (random.u8(..3), random.u8(..5));
            header.returning = random.u8(..8) == 0;
            let dlid = [PERMISSIVE_LID, FIRST_MULTICAST_LID, random.u16(..14)][random.usize(..3)];
            let packet = Packet::management(random.u32(..2), random.u16(..14), dlid, &smp.encode());
            manager.exchange(packet);
            manager.wait(0);
            prop_assert_eq!(manager.subnet.next(), Next::Idle);
        }
    }
}

#[test]
fn a_passive_node_says_what_the_file_says() {
    let mut manager = Manager::new(Topology::parse(SAMPLE.as_bytes()).unwrap()).unwrap();
    let mut ask = |path: &[u8], attribute| manager.ask(path, attribute, 0, None).unwrap();
    let bob = NodeInfo::decode(&ask(&[1, 4], SubnetAttribute::NODE_INFO));
    assert_eq!(
        (bob.node_guid, bob.port_guid, bob.vendor_id, bob.device_id),
        (0xc0, 0xc1, 0x119f, 0x101b)
    );
    assert!(ask(&[1, 4], SubnetAttribute::NODE_DESCRIPTION).starts_with(b"bob \"new\" #2\0"));
    let port = PortInfo::decode(&ask(&[1, 4], SubnetAttribute::PORT_INFO));
    assert_eq!(
        (port.lid, port.link_width_active, port.link_speed_ext_active),
        (12, 16, 4)
    );
    let router = NodeInfo::decode(&ask(&[1, 5], SubnetAttribute::NODE_INFO));
    assert_eq!(router.node_type, 3);
    assert!(SwitchInfo::decode(&ask(&[1], SubnetAttribute::SWITCH_INFO)).enhanced_port0);
    let beyond = manager.ask(&[1, 4, 1], SubnetAttribute::NODE_INFO, 0, None);
    assert!(beyond.is_err());
}

#[test]
fn a_unicast_loop_ends_and_is_counted() {
    let mut manager = Manager::up(torus("3", 1).unwrap());
    assert!(manager.answers("host1"));
    let lid = manager.lid("host1");
    for name in ["switch0", "switch1", "switch2"] {
        let mut block = manager.ask_node(name, SubnetAttribute::LINEAR_FORWARDING, 0, None);
        block[usize::from(lid)] = 2;
        manager.ask_node(name, SubnetAttribute::LINEAR_FORWARDING, 0, Some(block));
    }
    assert!(!manager.answers("host1") && manager.answers("host2"));
    let errors = manager.counts(Kind::Switch, "PortRcvSwitchRelayErrors");
    assert_eq!(errors.iter().sum::<u64>(), 1);
}

#[test]
fn multicast_follows_the_masks() {
    let copies = Manager::up(tree(8, 2, 4)).multicast(|name| match name {
        "leaf0" => 0b1110,
        "spine0" => 0b10010,
        "leaf3" => 0b1100,
        _ => 0b11110,
    });
    assert_eq!(copies, [1, 0, 0, 0, 0, 0, 1]);
}

#[test]
fn a_multicast_loop_reaches_each_host_once() {
    let mut manager = Manager::up(torus("4x4", 1).unwrap());
    assert_eq!(manager.multicast(|_| !0), [1; 15]);
    let errors = manager.counts(Kind::Switch, "PortRcvSwitchRelayErrors");
    // Each switch sends three copies on, and the first one four. Fifteen reach a new switch.
    assert_eq!(errors.iter().sum::<u64>(), 16 * 3 + 1 - 15);
}

#[test]
fn a_pulled_cable_is_reported_and_counted() {
    let mut manager = Manager::up(tree(8, 2, 4));
    let link = manager.link("leaf3", 2);
    manager.subnet.set_plugged(link, false, &mut manager.own);
    assert_eq!(manager.traps(), [manager.lid("leaf3")]);
    assert!(!manager.answers("host7") && manager.answers("host6"));
    let counters = manager.counters(manager.lid("leaf3"), 2, 0).unwrap();
    assert_eq!((counters.link_downs, counters.transmit_discards), (1, 1));
    manager.subnet.set_plugged(link, true, &mut manager.own);
    assert_eq!(manager.traps().len(), 1);
    assert_eq!(manager.port_info("host7", 1).state, PortState::INIT);
}

#[test]
fn a_manager_can_disable_a_link_between_switches() {
    let mut manager = Manager::up(tree(8, 2, 4));
    for (physical_state, state) in [(3, PortState::DOWN), (2, PortState::INIT)] {
        let info = PortInfo {
            physical_state,
            ..Default::default()
        };
        manager.ask_node("spine1", SubnetAttribute::PORT_INFO, 4, Some(info.encode()));
        assert!(!manager.traps().is_empty());
        assert_eq!(manager.port_info("leaf3", 4).state, state);
    }
}

#[test]
fn a_switch_that_was_off_has_forgotten_its_tables() {
    let mut manager = Manager::up(tree(8, 2, 4));
    let (spine, own) = (manager.end("spine0", 0).node, manager.end("host0", 1).node);
    let reached = |manager: &mut Manager| {
        let hosts = (1..8).filter(|n| manager.answers(&format!("host{n}")));
        hosts.count()
    };
    assert!(manager
        .subnet
        .set_power(own, false, &mut manager.own)
        .is_err());
    manager
        .subnet
        .set_power(spine, false, &mut manager.own)
        .unwrap();
    assert!(manager.traps().contains(&manager.lid("leaf0")));
    assert!(reached(&mut manager) < 7);
    manager.sweep().unwrap();
    assert_eq!((manager.found.len(), reached(&mut manager)), (13, 7));

    manager
        .subnet
        .set_power(spine, true, &mut manager.own)
        .unwrap();
    assert_eq!(manager.traps().len(), 4);
    let table = manager.ask(&[1, 3], SubnetAttribute::LINEAR_FORWARDING, 0, None);
    assert_eq!(table.unwrap(), [0xff; 64]);
}

#[test]
fn a_slower_link_trains_again() {
    let mut manager = Manager::up(torus("2", 1).unwrap());
    let rate = |manager: &mut Manager| {
        let ends = ["host1", "switch1"].map(|name| manager.port_info(name, 1));
        ends.map(|info| Rate::of(&info, &Default::default()).to_string())
    };
    let narrow = Degradation {
        width: Some(Width::X1),
        ..Default::default()
    };
    let speed = |speed| Degradation {
        speed: Some(speed),
        ..Default::default()
    };
    manager.degrade("host1", 1, Some(narrow));
    manager.degrade("switch1", 1, Some(speed(Speed::Ddr)));
    assert_eq!(manager.traps().len(), 4);
    assert_eq!(rate(&mut manager), ["1xDDR"; 2]);
    let (link, faster) = (manager.link("host1", 1), Some(speed(Speed::Hdr)));
    assert!(manager
        .subnet
        .degrade(link, faster, &mut manager.own)
        .is_err());
    manager.degrade("host1", 1, None);
    assert_eq!(manager.traps().len(), 2);
    assert_eq!(rate(&mut manager), ["4xEDR"; 2]);
}

#[test]
fn each_lost_packet_is_counted_on_its_link() {
    let mut manager = Manager::up(tree(8, 2, 4));
    let lossy = Degradation {
        loss: Some(30.0),
        ..Default::default()
    };
    manager.degrade("host7", 1, Some(lossy));
    assert!((0..100).all(|_| manager.answers("host6")));
    let lost = (0..400).filter(|_| !manager.answers("host7")).count();
    manager.degrade("host7", 1, None);
    let [there, back] = [("host7", 1), ("leaf3", 2)].map(|(name, port)| {
        let counters = manager.counters(manager.lid(name), port, 0).unwrap();
        usize::from(counters.receive_errors)
    });
    assert!((90..150).contains(&there) && back > 0, "{there} {back}");
    assert_eq!(there + back, lost);
    let cleared = manager.counters(manager.lid("host7"), 1, 1 << 3).unwrap();
    assert_eq!(cleared.receive_errors, 0);
}

#[test]
fn a_delay_holds_packets_each_way() {
    let mut manager = Manager::up(tree(8, 2, 4));
    let late = Degradation {
        delay_ms: Some(20),
        ..Default::default()
    };
    manager.degrade("host7", 1, Some(late));
    assert!(!manager.answers("host7") && manager.answers("host6"));
    for (milliseconds, replies) in [(20, 0), (19, 0), (1, 1)] {
        manager.wait(milliseconds);
        assert_eq!(manager.own.inbox.len(), replies);
    }
    let counters = manager.counters(manager.lid("leaf3"), 2, 0).unwrap();
    assert_eq!(counters.transmit_wait, 20_000);
}

#[test]
fn symbol_errors_grow_each_second_until_the_link_is_restored() {
    let mut manager = Manager::up(tree(8, 2, 4));
    let noisy = Degradation {
        symbol_errors: Some(7),
        ..Default::default()
    };
    manager.degrade("leaf3", 2, Some(noisy));
    manager.wait(2500);
    manager.degrade("leaf3", 2, None);
    manager.wait(2500);
    for (name, port, errors) in [("host7", 1, 21), ("leaf3", 2, 21), ("leaf3", 1, 0)] {
        let counters = manager.counters(manager.lid(name), port, 0).unwrap();
        assert_eq!(counters.symbol_errors, errors);
    }
    assert_eq!(manager.subnet.next(), Next::Idle);
}

/// Runs `body` with options that put cards at `places` in the topology `text`.
fn with_topology<T>(text: &str, places: &[&str], body: impl FnOnce(&Options) -> T) -> T {
    let path = std::env::temp_dir().join(format!("hcasim-{:x}.topology", fastrand::u64(..)));
    fs::write(&path, text).unwrap();
    let result = body(&Options {
        topology: Some(path.clone()),
        place: places.iter().map(|&name| name.into()).collect(),
        ..Default::default()
    });
    fs::remove_file(path).unwrap();
    result
}

#[test]
fn a_card_takes_the_identity_and_the_links_of_its_host() {
    let cards = ["connectx3-en", "connectx3-dual", "sinai"];
    let mut host = with_topology(SAMPLE, &["", "", "bob"], |o| Host::new(&cards, o));
    let unlinked = [0, 1, 2].map(|card| host.fabric.unlinked_ports(card));
    assert_eq!(unlinked, [vec![1, 2], vec![2], vec![]]);
    host.at = 1;
    // A reset must not bring the card's own identity back.
    host.card().power_on();
    let port = host.card().port_mut(1);
    assert_eq!((port.guid(0), port.info.lid), (0xb2, 11));
    assert_eq!(host.card().profile().description, "ada HCA-1");
    let ports = host.fabric.ports(&Target::Node("rack1".into())).unwrap();
    let ports = ports.iter().map(|p| (p.port, p.peer_port, &*p.rate));
    assert_eq!(
        Vec::from_iter(ports),
        [(3, 1, "4xFDR10"), (4, 1, "2xSDR"), (5, 1, "4xFDR10")]
    );
}

#[test]
fn a_card_with_too_few_ports_leaves_links_out() {
    let text = "Switch 4 \"s\"\n[1] \"a\"[1]\n[2] \"a\"[2]\n[3] \"b\"[1]\n\
                Ca 2 \"a\"\n[1] \"s\"[1]\n[2] \"s\"[2]\nCa 1 \"b\"\n[1] \"s\"[3]";
    let mut host = with_topology(text, &[], |options| Host::new(&["sinai"], options));
    let ports = host.fabric.ports(&Target::Node("s".into())).unwrap();
    let ports = ports.iter().map(|port| (port.port, &*port.peer));
    assert_eq!(Vec::from_iter(ports), [(1, "a"), (3, "b")]);
}

#[test]
fn a_wrong_place_is_refused() {
    let mistakes: [(&[&str], &[&str], &str); 5] = [
        (&["sinai"], &["rack1"], "not a host"),
        (&["sinai"], &["ada", "bob"], "more places than cards"),
        (&["sinai"; 2], &["ada", "0xb0"], "two cards"),
        (&["sinai"; 3], &[], "no host left for card 2"),
        (&["connectx3-en"], &["ada"], "no InfiniBand port"),
    ];
    for (cards, places, cause) in mistakes {
        let profiles = Vec::from_iter(cards.iter().map(|card| Profile::load(card).unwrap()));
        let fabric = with_topology(SAMPLE, places, |o| {
            Fabric::new(&profiles, o, Instant::now())
        });
        let error = format!("{:#}", fabric.err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_one_switch_takes_the_same_faults() {
    let (mut host, mut a, _) = pair("connectx3", RC, &Options::default());
    let request = br#"{"op":"degrade","node":"hcasim switch","port":2,"change":{"loss":100}}"#;
    assert_eq!(control::answer(&mut host.fabric, request).error, None);
    let remote = RemoteSegment::default().encode();
    a.send(&mut host, SendOpcode::RDMA_WRITE, &remote);
    host.run_for(Duration::from_secs(1));
    assert_eq!(a.poll(&mut host), [Err(Syndrome::RETRY_EXCEEDED)]);
    let far = &host.fabric.ports(&Target::Card(1)).unwrap()[0];
    assert_eq!(far.counters["PortRcvErrors"], 8);

    // A cable has one state, whichever end is named.
    for (request, state) in [
        (
            r#"{"op":"link","node":"hcasim","port":2,"up":false}"#,
            "DOWN",
        ),
        (r#"{"op":"link","card":1,"port":1,"up":true}"#, "INIT"),
    ] {
        assert_eq!(
            control::answer(&mut host.fabric, request.as_bytes()).error,
            None
        );
        assert_eq!(host.fabric.ports(&Target::Card(1)).unwrap()[0].state, state);
    }
}
