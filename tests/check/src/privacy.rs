// SPDX-License-Identifier: GPL-2.0

//! Keeping what identifies a card or a machine out of the report.
//!
//! Numbers that are known to do so are removed however they are spelt. So is all that merely looks
//! like a GUID, a GID, or a MAC or IP address, as the log may name other machines too.

use crate::card::{list, read};
use regex_lite::{Captures, Regex};
use std::collections::BTreeSet;

const REMOVED: &str = "[removed]";
/// A shorter number would match by chance.
const MIN_DIGITS: usize = 8;
/// Groups of digits, as in GUIDs, GIDs, MAC addresses and UUIDs; and IPv4 addresses.
const GROUPS: &str =
    r"\b[0-9a-f]{1,8}(?:(?:::?|-)[0-9a-f]{1,12}){3,}\b|\b\d{1,3}(?:\.\d{1,3}){3}\b";
/// An IPv6 address with `::`. Its first group tells it from a path in Rust.
const SHORT_IPV6: &str = concat!(
    r"\b(?:\d[0-9a-f]{1,3}|f[cd][0-9a-f]{2}|fe[8c]0|ff\d[0-9a-f])(?::[0-9a-f]{1,4})*",
    r"::(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4})*\b)?"
);
const LONG_NUMBER: &str = "[0-9a-f]{12,}";

/// Whether a long number is a mask, a small value or a kernel address. No vendor's OUI gives those.
fn is_harmless(digits: &str) -> bool {
    let digits = digits.to_lowercase();
    digits.chars().all(|digit| matches!(digit, '0' | 'f'))
        || (digits.len() == 16 && (digits.starts_with("ffff") || digits.starts_with("00000000")))
}

fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?i){pattern}")).expect("all foreign text in it is escaped")
}

#[derive(Default)]
pub struct Privacy {
    /// In hexadecimal, without zeros at either end.
    numbers: BTreeSet<String>,
    words: BTreeSet<String>,
}

impl Privacy {
    /// Adds a GUID or a MAC address, in both byte orders.
    pub fn learn_number(&mut self, number: u64) {
        for number in [number, number.swap_bytes()] {
            let digits = format!("{number:x}");
            let digits = digits.trim_end_matches("00");
            if format!("{number:x}").len() >= MIN_DIGITS && digits.len() >= MIN_DIGITS - 2 {
                self.numbers.insert(digits.into());
            }
        }
    }

    /// Adds an address as sysfs shows it. That of a GID or of IPoIB ends in a GUID.
    fn learn_address(&mut self, text: &str) {
        let digits = text.replace(':', "");
        let last = digits
            .get(digits.len().saturating_sub(16)..)
            .unwrap_or_default();
        self.learn_number(u64::from_str_radix(last, 16).unwrap_or(0));
    }

    fn learn_host(&mut self, name: &str) {
        let short = name.split('.').next().unwrap_or_default();
        let names = [name, short].into_iter().filter(|name| !name.is_empty());
        self.words.extend(names.map(String::from));
    }

    /// Adds what sysfs shows now. The kernel has all of it at hand, and asks no card.
    pub fn learn_machine(&mut self) {
        self.learn_host(&read("/proc/sys/kernel/hostname"));
        for part in ["product", "board", "chassis"] {
            let serial = read(format!("/sys/class/dmi/id/{part}_serial"));
            // Boards without one say such things as "None" or "0".
            if serial.len() > 4 && serial.contains(|letter: char| letter.is_ascii_digit()) {
                self.words.insert(serial);
            }
        }
        for device in list("/sys/class/infiniband") {
            let gids = list(device.join("ports"))
                .into_iter()
                .map(|port| port.join("gids/0"));
            for file in gids.chain(["node_guid", "sys_image_guid"].map(|name| device.join(name))) {
                self.learn_address(&read(file));
            }
        }
        for link in list("/sys/class/net") {
            self.learn_address(&read(link.join("address")));
        }
    }

    pub fn scrub(&self, text: &str) -> String {
        let addresses = regex(&format!("{SHORT_IPV6}|{GROUPS}"));
        let mut text = addresses.replace_all(text, REMOVED).into_owned();
        let long = |found: &Captures<'_>| match is_harmless(&found[0]) {
            true => found[0].to_owned(),
            false => REMOVED.to_owned(),
        };
        text = regex(LONG_NUMBER).replace_all(&text, long).into_owned();

        // One pass, so that no word is looked for in the mark that another has left. One number may
        // be the start of another, so the longest are tried first.
        let word = |word: &String| format!(r"\b{}\b", regex_lite::escape(word));
        let spread =
            |digits: &String| Vec::from_iter(digits.chars().map(String::from)).join("[-:._ ]?");
        let numbers = self.numbers.iter().map(spread);
        let mut known = Vec::from_iter(numbers.chain(self.words.iter().map(word)));
        known.sort_by_key(|pattern| std::cmp::Reverse(pattern.len()));
        known.insert(0, regex_lite::escape(REMOVED));
        regex(&known.join("|"))
            .replace_all(&text, REMOVED)
            .into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strangers_addresses_are_removed() {
        for secret in [
            "f452:1403:007b:cba1",
            "0xF4521403007BCBA1",
            "fe80:0000:0000:0000:f452:1403:007b:cba1",
            "fe80::f652:1403:7b:cba1",
            "80:00:02:08:fe:80:00:00:00:00:00:00:f4:52:14:03:00:7b:cb:a1",
            "f4-52-14-7b-cb-a1",
            "f452147bcba1",
            "192.168.1.20",
            "2001:db8::1",
            "2001:db8:7::",
            "2001:db8:7:8::",
            "FD12::a:b",
            "fe80::1",
        ] {
            let scrubbed = Privacy::default().scrub(&format!("from {secret}, twice"));
            assert_eq!(
                scrubbed.replace("0x", ""),
                "from [removed], twice",
                "{secret}"
            );
        }
    }

    #[test]
    fn known_numbers_and_names_are_removed_in_any_spelling() {
        let mut privacy = Privacy::default();
        privacy.learn_address("00:02:c9:a1:b2:c3");
        privacy.learn_address("00:02:c9:a1:b2:00");
        privacy.learn_host("node-7.example.org");
        for (text, scrubbed) in [
            ("mac 0x2c9a1b2c3", "mac 0x[removed]"),
            ("00 02 C9 A1 B2 C3", "00 0[removed]"),
            ("0002.c9a1.b2c3", "000[removed]"),
            ("c3 b2 a1 c9 02 00", "[removed] 00"),
            (
                "NODE-7 HCA-1, node-7.example.org",
                "[removed] HCA-1, [removed]",
            ),
        ] {
            assert_eq!(privacy.scrub(text), scrubbed);
        }
    }

    #[test]
    fn what_we_need_stays() {
        let mut privacy = Privacy::default();
        privacy.learn_address("00:00:00:00:00:00");
        privacy.learn_address("");
        privacy.learn_host("a");
        let text =
            "[12.345] mlx_rhca 0000:01:00.0: firmware 2.42.5000, ib_rhca::cmd::add+0x1f/0x40 \
            feed::add <u32 as Add>::add mlx5::cafe::bad \
            RAX: ffff888003a1b2c0 RBX: 0000000000001000 mask 0x0000ffffffffffff";
        assert_eq!(privacy.scrub(text), text);
    }
}
