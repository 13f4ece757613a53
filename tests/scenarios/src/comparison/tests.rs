// SPDX-License-Identifier: GPL-2.0

//! The comparison, on transcripts of a few lines.

use super::allowed::{self, Allowed, Difference};
use super::{coverage, differences, Transcript};

const NOP: &str = "command NOP 00000000000000000000001f0000000000000000ffff000000800031";
const RUN_FW: &str = "command RUN_FW 0000000000000000000000000000000000000000ffff000000800ff6";

fn transcript(step: &str, lines: &[&str]) -> Transcript {
    let text = format!("card connectx3\nstep {step}\n{}\n", lines.join("\n"));
    Transcript::parse(&text).unwrap()
}

/// The messages for one `step`, under a table with `rules`.
fn compare(step: &str, c: &[&str], rust: &[&str], rules: &str) -> Vec<String> {
    let table =
        format!("[[difference]]\nwhat = 'w'\ngain = 'g'\nprecedent = 'p'\nrules = [{rules}]");
    let allowed = Allowed::on("connectx3", &table).unwrap();
    let mut faults = differences(&transcript(step, c), &transcript(step, rust), &allowed);
    faults.extend(allowed.unused());
    faults
}

/// A send with one gather entry.
fn send(flags: u32, lkey: u32, address: u64) -> String {
    format!("send RC/SEND 0000000a00000002{flags:08x}0000000000000021{lkey:08x}{address:016x}")
}

#[test]
fn a_message_names_the_wqe_the_offset_and_both_values() {
    assert_eq!(
        compare("requests", &[&send(0xc, 1, 0)], &[&send(0x8, 1, 0)], ""),
        ["RC/SEND WQE: at 0x08 ours is 0x00000008, and the C driver's 0x0000000c (number 1 of requests)"]
    );
}

#[test]
fn pages_and_keys_may_differ_but_not_an_offset_or_a_missing_key() {
    let faults = |lkey, address| {
        compare(
            "requests",
            &[&send(0, 0x4200, 0x7108)],
            &[&send(0, lkey, address)],
            "",
        )
        .len()
    };
    assert_eq!(faults(0x9900, 0x12_3108), 0);
    assert_eq!(faults(0x4200, 0x7110), 1);
    assert_eq!(faults(0, 0x7108), 1);
}

#[test]
fn an_unpaired_word_needs_a_value_that_c_sends_there() {
    let c = ["config 0x4 0601", "config 0x4 0201"];
    assert!(compare("probe", &c, &[c[1]; 3], "").is_empty());
    assert!(compare("probe", &c, &["config 0x4 0701"], "")[0].contains("0x01020000 or 0x01060000"));
    let wider = compare("probe", &c, &["config 0x4 06010000"], "");
    assert!(wider[0].starts_with("write of 2 bytes") && wider[0].ends_with("ours never does"));
    assert!(wider[1].starts_with("write of 4 bytes") && wider[1].ends_with("never sends it"));
}

#[test]
fn a_new_missing_repeated_or_moved_command_is_a_difference() {
    let first = |c: &[&str], rust: &[&str]| compare("probe", c, rust, "").remove(0);
    assert!(first(&[NOP], &[NOP, RUN_FW]).contains("the C driver never sends it"));
    assert!(first(&[NOP, RUN_FW], &[NOP]).contains("ours never does"));
    assert!(first(&[NOP], &[NOP, NOP]).contains("2 of ours, and 1 of"));
    assert!(first(&[RUN_FW, NOP], &[NOP, RUN_FW]).contains("ours comes before RUN_FW"));
}

#[test]
fn a_rule_allows_only_its_own_value_and_must_be_needed() {
    let rule =
        "{ allow = 'bits', cards = '.*', kind = 'RC/SEND WQE', at = 8, bits = 0xc, ours = 8 }";
    let faults = |ours| compare("requests", &[&send(0xc, 1, 0)], &[&send(ours, 1, 0)], rule);
    assert!(faults(0x8).is_empty());
    assert!(faults(0x4)[0].contains("ours is 0x00000004"));
    assert!(faults(0xa)[0].contains("ours is 0x0000000a"));
    assert!(faults(0xc)[0].contains("does not differ as the table says"));
}

#[test]
fn only_a_steps_last_multicast_list_counts() {
    let filter = |mac: u64, modifier: u8| {
        format!(
            "command SET_MCAST_FLTR {mac:016x}000000010000000000000000ffff00000080{modifier}048\n"
        )
    };
    let list = |mac| filter(0, 1) + &filter(mac, 0) + &filter(0, 2);
    let faults = |c: String, rust: String| {
        let [c, rust] = [c, rust].map(|lines| {
            Transcript::parse(&format!("card connectx3-en\nstep join\n{lines}")).unwrap()
        });
        differences(&c, &rust, &Allowed::on("", "difference = []").unwrap()).len()
    };
    assert_eq!(faults(list(7) + &list(8), list(8)), 0);
    assert_eq!(faults(list(7) + &list(8), list(7)), 1);
}

#[test]
fn what_no_work_has_sent_is_named() {
    let gaps = coverage::gaps(&transcript("probe", &[NOP])).unwrap();
    let has = |name: &str| gaps.iter().any(|gap| gap.starts_with(&format!("{name}:")));
    assert!(["RUN_FW", "HW2SW_CQ", "LSO", "UC SQERR2RTS_QP"]
        .into_iter()
        .all(has));
    assert!(!["NOP", "SYS_EN", "RC SQERR2RTS_QP"].into_iter().any(has));
}

#[test]
fn the_manual_lists_the_allowed_differences_word_for_word() {
    let manual = include_str!("../../../../Documentation/differences.rst");
    let (_, list) = manual
        .split_once(".. This list repeats tests/scenarios/allowed.toml.\n")
        .unwrap();
    let words = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    let mut items = list.trim().split("\n\n").map(words);
    for Difference {
        what,
        gain,
        precedent,
        ..
    } in allowed::parse(allowed::TABLE).unwrap()
    {
        assert!(!gain.is_empty() && !precedent.is_empty(), "{what}");
        assert_eq!(
            items.next(),
            Some(format!("{what} *Gain:* {gain} *Precedent:* {precedent}"))
        );
    }
    assert_eq!(items.next(), None);
}
