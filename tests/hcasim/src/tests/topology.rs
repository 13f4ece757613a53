// SPDX-License-Identifier: GPL-2.0

//! Tests of topology files, of the shapes, and of names.

use super::seeded;
use crate::topology::{End, FatTree, Kind, Rate, Topology, Torus, MAX_LIDS};
use proptest::prelude::*;
use std::collections::BTreeSet;

pub fn tree(hosts: u32, levels: u32, ports: u8) -> Topology {
    let shape = FatTree {
        hosts,
        levels: Some(levels),
        ports: Some(ports),
        rate: "4xQDR".parse().unwrap(),
    };
    shape.build().unwrap()
}

pub fn torus(size: &str, hosts_per_switch: u8) -> anyhow::Result<Topology> {
    let shape = Torus {
        size: size.into(),
        hosts_per_switch,
        rate: "4xEDR".parse().unwrap(),
    };
    shape.build()
}

/// As today's tool prints it. The first host has only its second port cabled.
pub const SAMPLE: &str = r#"#
# Topology file: generated on Fri Jan  1 10:00:00 2027
#

vendid=0x2c9
devid=0xd2f0
sysimgguid=0xa0
switchguid=0xa0(a1)
Switch	40 "S-00000000000000a0"		# "MF0;rack1:MQM8700/U1" enhanced port 0 lid 7 lmc 0
[3]	"H-00000000000000b0"[2](b2) 		# "ada HCA-1" lid 11 4xEDR
[4]	"H-00000000000000c0"[1](c1) 		# "bob "new" #2" lid 12 2xHDR
[5]	"R-00000000000000d0"[1](d1) 		# "gateway" lid 13 4xFDR10

vendid=0x2c9
devid=0x1017
sysimgguid=0xb3
caguid=0xb0
Ca	2 "H-00000000000000b0"		# "ada HCA-1"
[2](b2) 	"S-00000000000000a0"[3]		# lid 11 lmc 0 "MF0;rack1:MQM8700/U1" lid 7 4xEDR

vendid=0x119f
devid=0x101b
caguid=0xc0
Ca	1 "H-00000000000000c0"		# "bob "new" #2"
[1](c1) 	"S-00000000000000a0"[4]		# lid 12 lmc 0 "MF0;rack1:MQM8700/U1" lid 7 2xHDR

vendid=0x2c9
devid=0xc839
rtguid=0xd0
Rt	1 "R-00000000000000d0"		# "gateway"
[1](d1) 	"S-00000000000000a0"[5]		# lid 13 lmc 0 "MF0;rack1:MQM8700/U1" lid 7 4xFDR10
"#;

fn parse(text: &str) -> Topology {
    Topology::parse(text.as_bytes()).unwrap()
}

fn refusal(text: &str) -> String {
    format!("{:#}", Topology::parse(text.as_bytes()).unwrap_err())
}

#[test]
fn a_file_is_printed_as_it_was_read() {
    let topology = parse(SAMPLE);
    let printed = topology.to_string();
    assert_eq!(
        Vec::from_iter(printed.lines().skip(2)),
        Vec::from_iter(SAMPLE.lines().skip(2))
    );
    assert!(printed.contains("1 switches, 2 hosts, 1 routers, 3 links, 4 LIDs"));
    let ada = &topology.nodes[1];
    assert_eq!((ada.ports[2].guid, ada.ports[2].lid), (0xb2, 11));
}

#[test]
fn a_file_may_be_as_people_have_it() {
    let grouped = SAMPLE
        .replacen(
            "\nvendid",
            "Chassis 1 (guid 0xa0)\n# Spine Nodes\nvendid",
            1,
        )
        .replace("=0xa0\n", "=0xa0\t\t# Chassis 1\n")
        .replace("(a1)", "(a1)\t# ISR9288 Spine 1 Chip 1")
        .replace("[3]", "[3][ext 19]")
        .replace("vendid=0x119f", "Non-Chassis Nodes\n\nvendid=0x119f");
    let forms = [
        grouped,
        SAMPLE.replace('\n', "\r\n"),
        SAMPLE.replace('\n', "\r"),
        SAMPLE.replace('\t', "\u{a0} "),
        SAMPLE.replace('\n', "  \n    "),
        SAMPLE.replace("DR\n", "DR s=4 w=2 v=4\n"),
        SAMPLE.replace("vendid=0x119f", "ibwarn: [7] timeout\nvendid=0x119f"),
        format!("\u{feff}{}", &SAMPLE[SAMPLE.find("vendid").unwrap()..]),
        format!("[root@ada ~]# ibnetdiscover\n{SAMPLE}[1]+ Done\n[root@ada ~]# "),
        format!("$ ibswitches\nSwitch\t: 0xa0 ports 40 \"rack1\"\n$ ibnetdiscover\n{SAMPLE}"),
    ];
    for form in forms {
        assert_eq!(parse(&form), parse(SAMPLE), "{form}");
    }
    let utf16 = "\u{feff}".encode_utf16().chain(SAMPLE.encode_utf16());
    let utf16 = Vec::from_iter(utf16.flat_map(u16::to_le_bytes));
    assert_eq!(Topology::parse(&utf16).unwrap(), parse(SAMPLE));
}

#[test]
fn old_output_has_no_quotes_port_guids_or_rates() {
    let topology = parse(
        "switchguids=0xa0\nSwitch 8 \"S-00000000000000a0\" # Old Switch port 0 lid 6\n\
         [2] \"H-00000000000000b0\"[1]\n[3] \"plain\"[1]\n\n\
         Hca 2 \"H-00000000000000b0\" # Old Host\n[1] \"S-00000000000000a0\"[2] # lid 4 lmc 1\n\n\
         Hca 1 \"plain\"\n[1] \"S-00000000000000a0\"[3]",
    );
    let seen = topology.nodes.iter();
    let seen = seen.map(|node| (&*node.description, node.address(1).lid));
    assert_eq!(
        Vec::from_iter(seen),
        [("Old Switch", 6), ("Old Host", 4), ("plain", 0)]
    );
    assert_eq!(topology.nodes[1].ports[1].guid, 0xb1);
    assert_eq!(topology.links[0].rate, None);
}

#[test]
fn a_link_has_the_rate_that_both_ends_know() {
    let rate = |text: &str| parse(text).links[0].rate.map(|rate| rate.to_string());
    assert_eq!(
        rate(&SAMPLE.replacen("4xEDR", "1xNDR", 1)).unwrap(),
        "1xEDR"
    );
    assert_eq!(rate(&SAMPLE.replace("4xEDR", "4xXDR")).unwrap(), "4xNDR");
    assert_eq!(rate(&SAMPLE.replace("4xEDR", "4x???")), None);
}

#[test]
fn each_rate_is_read_back_from_its_port() {
    for width in ["1x", "2x", "4x", "8x", "12x"] {
        for speed in ["SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR"] {
            let name = format!("{width}{speed}");
            let (info, mlnx) = name.parse::<Rate>().unwrap().port_info();
            assert_eq!(Rate::of(&info, &mlnx).to_string(), name);
            assert_ne!(info.link_width_active & info.link_width_supported, 0);
        }
    }
}

#[test]
fn a_broken_file_gets_its_line_and_the_cause() {
    let mistakes = [
        ("devid=0x1017", "devid=0x10170", "line 15: devid is"),
        ("devid=0x1017", "oops", "line 15: 'oops' is neither"),
        ("Switch\t40", "Switch\t300", "line 9: a node has 1 to 254"),
        ("Switch\t40", "Switch\t4", "line 12: there is no port 5"),
        ("[4]\t\"H", "[3]\t\"H", "line 11: port 3 of the node on"),
        ("[4]\t\"H", "[0]\t\"H", "line 11: '0' is not a port's"),
        ("\"[4]", "\"[5]", "line 11: line 25 says that"),
        ("\"[2](b2)", "\"[1]", "b0\" on line 18 has no line for its"),
        ("\"[2](b2)", "\"", "line 10: a port's number is missing"),
        ("[1](c1) \t\"", "[1](b2)\"", "line 25: the GUID 0x0"),
        ("caguid=0xc0", "caguid=0xb0", "b0 is taken by line 18"),
        ("caguid=0xc0", "caguid=none", "line 23: 'none' is not a"),
        ("Rt\t1 \"R", "Rt\t1 \"X", "d0\" has no record; is the"),
        ("2xHDR", "2xHRD", "line 11: '2xHRD' is not a rate"),
        ("# \"gateway\"\n", "gate\n", "line 30: 'gate' needs a #"),
    ];
    for (old, new, cause) in mistakes {
        let error = refusal(&SAMPLE.replacen(old, new, 1));
        assert!(error.contains(cause), "{new}: {error}");
    }
    assert!(refusal(&SAMPLE.repeat(2)).contains("has a record already, on line 9"));
    assert!(refusal("").starts_with("no line describes a node"));
    assert!(refusal("\nCa 1 \"alone\"").starts_with("line 2: no node has a link"));
    assert!(refusal("Ca 1 \"a\"\n[1] \"a\"[1]").ends_with("leads to itself"));
}

#[test]
fn a_subnet_has_49151_lids() {
    let switches = |count| String::from_iter((0..count).map(|n| format!("Switch 1 \"s{n}\"\n")));
    let full = switches(MAX_LIDS - 2) + "Ca 1 \"a\"\n[1] \"b\"[1]\nCa 1 \"b\"\n[1] \"a\"[1]\n";
    assert_eq!(parse(&full).lids(), 49_151);
    // Reading stops at the first line that is too much.
    let error = refusal(&(switches(MAX_LIDS + 1) + "Switch 0 \"broken\""));
    assert!(error.starts_with("line 49152: ") && error.ends_with("49151 LIDs"));
    let wide = switches(5000).replace(" 1 ", " 254 ");
    assert!(refusal(&wide).ends_with("more than 1048576 ports"));

    for hosts in [46_000, u32::MAX] {
        let shape = FatTree {
            hosts,
            levels: None,
            ports: None,
            rate: Rate::ASSUMED,
        };
        assert!(shape.build().unwrap_err().to_string().contains("49151"));
    }
    for size in ["160x160", "9999999999x9999999999x9999999999"] {
        assert!(torus(size, 1).unwrap_err().to_string().contains("49151"));
    }
}

#[test]
fn shapes_have_their_sizes() {
    let counts = |t: Topology| (t.count(Kind::Switch), t.count(Kind::Host), t.links.len());
    assert_eq!(counts(tree(16, 2, 8)), (8, 16, 32));
    assert_eq!(counts(tree(1024, 3, 16)), (320, 1024, 3072));
    let grid = torus("3x4", 2).unwrap();
    let node = grid.find("switch2-3").unwrap();
    let peers = grid.nodes[node].links();
    let peers = peers.map(|(port, link)| grid.name_of(grid.links[link].far(End { node, port })));
    assert_eq!(
        Vec::from_iter(peers).join(" "),
        "host22[1] host23[1] switch0-3[4] switch1-3[3] switch2-0[6] switch2-2[5]"
    );
    assert_eq!(counts(grid), (12, 24, 48));
}

#[test]
fn a_node_has_several_names() {
    let topology = parse(SAMPLE);
    for name in ["ada HCA-1", "ada", "0xb0", "0x00b2", "H-00000000000000b0"] {
        assert_eq!(topology.find(name).unwrap(), 1, "{name}");
    }
    assert_eq!(topology.find("rack1").unwrap(), 0);
    let error = topology.find("eve").unwrap_err().to_string();
    assert!(error.starts_with("no node has 'eve'") && error.contains("ada HCA-1"));
    let twins = parse(&SAMPLE.replace("gateway", "ada HCA-2"));
    let error = twins.find("ada").unwrap_err().to_string();
    assert!(error.starts_with("2 nodes") && error.contains("0x00000000000000d0"));
}

pub fn shapes() -> impl Strategy<Value = Topology> {
    let trees = (2..=3u32, 1..=4u8, any::<u32>()).prop_map(|(levels, half, hosts)| {
        tree(
            1 + hosts % (2 * u32::from(half).pow(levels)),
            levels,
            2 * half,
        )
    });
    let axes = proptest::collection::vec("[2-4]", 1..=3);
    let tori = (axes, 1..3u8).prop_map(|(axes, hosts)| torus(&axes.join("x"), hosts).unwrap());
    prop_oneof![trees, tori]
}

/// Each link from each of its ends, by GUIDs, so that the order of a file does not matter.
fn wiring(topology: &Topology) -> BTreeSet<[(u64, u8); 2]> {
    let links = topology.links.iter();
    let links = links.map(|link| {
        link.ends
            .map(|end| (topology.nodes[end.node].guid, end.port))
    });
    links.flat_map(|[a, b]| [[a, b], [b, a]]).collect()
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_shape_is_read_back_in_any_order(topology in shapes(), seed: u64) {
        let text = topology.to_string();
        prop_assert_eq!(&parse(&text).to_string(), &text);
        let mut records = Vec::from_iter(text.split("\n\n"));
        fastrand::Rng::with_seed(seed).shuffle(&mut records);
        prop_assert_eq!(wiring(&parse(&records.join("\n"))), wiring(&topology));
    }

    #[test]
    fn a_lost_line_of_a_node_or_a_port_is_noticed(topology in shapes(), pick: usize) {
        let text = topology.to_string();
        let lines = Vec::from_iter(text.lines().filter(|line| line.contains('"')));
        let error = refusal(&text.replacen(lines[pick % lines.len()], "", 1));
        prop_assert!(error.starts_with("line "), "{}", error);
    }

    #[test]
    fn damage_is_refused_or_leaves_a_sound_topology(seed: u64) {
        const BYTES: &[u8] = b"[]()\"#=x \n\t0129af\xff\xc3";
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..100 {
            let mut bytes = SAMPLE.as_bytes().to_vec();
            for _ in 0..random.u8(1..4) {
                let start = random.usize(..bytes.len());
                let end = bytes.len().min(start + random.usize(..4));
                bytes.splice(start..end, random.choose_multiple(BYTES.iter().copied(), 1));
            }
            match Topology::parse(&bytes) {
                Ok(topology) => {
                    prop_assert_eq!(wiring(&parse(&topology.to_string())), wiring(&topology));
                }
                Err(error) => prop_assert!(error.to_string().starts_with("line "), "{}", error),
            }
        }
    }
}
