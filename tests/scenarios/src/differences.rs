// SPDX-License-Identifier: GPL-2.0

//! Compares what users see under the two drivers.

use anyhow::{ensure, Result};
use regex_lite::Regex;

/// Lines that may differ, as regular expressions. Documentation/differences.rst gives the reason
/// for each.
const LISTED: &[&str] = &[
    // With room for half of the clock's offset, mlx4_ib counts a field that is not there.
    "^ioctl with 304 and 1[2-5] bytes:",
];

/// Fails unless both texts have the same lines, but for listed differences.
pub fn same(c: &str, rust: &str) -> Result<()> {
    let listed = LISTED
        .iter()
        .map(|pattern| Regex::new(pattern))
        .collect::<Result<Vec<_>, _>>()?;
    let [c, rust] = [c, rust].map(|text| {
        Vec::from_iter(
            text.lines()
                .filter(|line| !listed.iter().any(|pattern| pattern.is_match(line))),
        )
    });
    ensure!(!c.is_empty(), "there is nothing to compare");
    let only = |label, these: &[&str], those: &[&str]| -> String {
        let missing = these.iter().filter(|line| !those.contains(line));
        Vec::from_iter(
            missing
                .take(20)
                .map(|line| format!("\n{label} {}", line.trim())),
        )
        .concat()
    };
    ensure!(
        c == rust,
        "the drivers differ ({} lines and {}):{}{}",
        c.len(),
        rust.len(),
        only("C:   ", &c, &rust),
        only("Rust:", &rust, &c)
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
