// SPDX-License-Identifier: GPL-2.0

//! Compares what users see under the two drivers.

use anyhow::{ensure, Result};
use regex_lite::Regex;

/// What the C driver shows, as a regular expression, and what the Rust driver shows in its place.
/// Documentation/differences.rst gives the reason for each.
const LISTED: &[(&str, &str)] = &[
    // ConnectX sets no queue pairs aside for Ethernet and Fibre Channel, on one port or two.
    ("^max_qp: (163768|131000)$", "max_qp: 262080"),
    (
        "^max_res_rd_atom: (2620288|2096000)$",
        "max_res_rd_atom: 4193280",
    ),
    // It has no raw packet queue pairs, and so none of their offloads.
    ("^(device_cap_flags(?:_ex)?): 70655094$", "$1: 3546230"),
    ("^(device_cap_flags(?:_ex)?): 87432310$", "$1: 20323446"),
    (
        "^device_cap_flags: 0x04361c76$",
        "device_cap_flags: 0x00361c76",
    ),
    (
        "^device_cap_flags: 0x05361c76$",
        "device_cap_flags: 0x01361c76",
    ),
    (
        "^device_cap_flags_ex: 0x4361C76$",
        "device_cap_flags_ex: 0x361C76",
    ),
    (
        "^device_cap_flags_ex: 0x5361C76$",
        "device_cap_flags_ex: 0x1361C76",
    ),
    ("^RAW_IP_CSUM\n", ""),
    ("^raw packet caps:\nScatter FCS offload\n", ""),
    ("^raw_packet_caps: 2$", "raw_packet_caps: 0"),
    (
        "^max_tso: 131072\nsupported_qp:\nSUPPORT_RAW_PACKET$",
        "max_tso: 0",
    ),
    (
        r#"(max_tso"): 131072, ("tso_caps.supported_qpts"): 256"#,
        "$1: 0, $2: 0",
    ),
    // An mlx5 QP changes its port only in SQD, to which it has no way.
    ("^(device_cap_flags(?:_ex)?): 20323382$", "$1: 20323350"),
    (
        "^(device_cap_flags(?:_ex)?: 0x0?1361[cC])36\n(?:((?s:.*?))CHANGE_PHY_PORT\n)?",
        "${1}16\n$2",
    ),
    // A card with no clock has no time stamps.
    (
        "^completion timestamp_mask: 0x0000f{12}\n(core clock not supported)",
        "completion_timestamp_mask not supported\n$1",
    ),
    (
        "^(hca_core_clock: 0\n(?s:.*)^timestamp_mask): 281474976710655$",
        "$1: 0",
    ),
    // Its reply to the extended query_device holds whole fields only.
    (
        r"^(ioctl with 304 and [1-7] bytes): errno 0, \{.*",
        "$1: errno 22, {}",
    ),
    (
        r#"^(ioctl with 304 and 1[2-5] bytes: .*"response_length"): 12"#,
        "$1: 8",
    ),
    (
        "^(ConnectX --driver-request 1,0): errno 95$",
        "$1: errno 22",
    ),
];

fn with_single_spaces(text: &str) -> String {
    let lines = text
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
    Vec::from_iter(lines).join("\n")
}

/// Fails unless both texts have the same lines, but for listed differences.
pub fn same(c: &str, rust: &str) -> Result<()> {
    let [mut expected, found] = [c, rust].map(with_single_spaces);
    ensure!(!expected.is_empty(), "there is nothing to compare");
    for &(pattern, replacement) in LISTED {
        expected = Regex::new(&format!("(?m){pattern}"))?
            .replace_all(&expected, replacement)
            .into();
    }
    let only_in = |these: &str, those: &str| {
        let lines = these
            .lines()
            .filter(|line| !those.lines().any(|other| other == *line));
        Vec::from_iter(lines.take(20)).join("\n")
    };
    ensure!(
        expected == found,
        "the drivers differ. From the C driver's output, these lines were expected:\n{}\nThe Rust driver gave:\n{}",
        only_in(&expected, &found),
        only_in(&found, &expected)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::same;

    #[test]
    fn a_changed_missing_or_moved_line_is_a_difference() {
        assert!(same("a: 1\nb: 2", "a: 1\nb: 2").is_ok());
        for rust in ["a: 1\nb: 3", "a: 1", "b: 2\na: 1"] {
            assert!(same("a: 1\nb: 2", rust).is_err(), "{rust}");
        }
        assert!(same("", "").is_err());
    }
}
