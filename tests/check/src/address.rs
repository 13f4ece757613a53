// SPDX-License-Identifier: GPL-2.0

//! PCI addresses, as users type them.

use regex_lite::Regex;
use std::{fmt, str::FromStr};

/// An address as sysfs spells it.
#[derive(Clone, Debug)]
pub struct Address(String);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let form = r"(?i)^(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([01]?[0-9a-f])\.([0-7])$";
        let parts = Regex::new(form).expect("it is valid").captures(text.trim());
        let parts = parts.ok_or("a PCI address looks like 01:00.0 or 0000:01:00.0")?;
        let [domain, bus, slot, function] = [1, 2, 3, 4].map(|group| {
            let digits = parts.get(group).map_or("0", |found| found.as_str());
            u32::from_str_radix(digits, 16).expect("they are at most eight digits")
        });
        Ok(Self(format!(
            "{domain:04x}:{bus:02x}:{slot:02x}.{function}"
        )))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn spellings_become_that_of_sysfs() {
        for (typed, meant) in [
            ("0000:01:00.0", "0000:01:00.0"),
            ("AF:1F.7", "0000:af:1f.7"),
            (" 3:0.0\r\n", "0000:03:00.0"),
            ("10000:0A:00.1", "10000:0a:00.1"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "mlx4_0",
            "01:00",
            "01:20.0",
            "01:00.8",
            "../01:00.0",
            "15b3:1003",
        ] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
