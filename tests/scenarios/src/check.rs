// SPDX-License-Identifier: GPL-2.0

//! Assertions about text.

use anyhow::{ensure, Context, Result};
use regex_lite::Regex;

/// Fails unless `text` matches `pattern`, in which `^` and `$` match at each line. Returns the
/// first group, or the whole match.
pub fn find<'a>(text: &'a str, pattern: &str) -> Result<&'a str> {
    let found = Regex::new(&format!("(?m){pattern}"))?.captures(text);
    let found = found.and_then(|found| found.get(1).or(found.get(0)));
    Ok(found
        .with_context(|| format!("nothing matches /{pattern}/ in:\n{}", last_lines(text, 150)))?
        .as_str())
}

/// Fails unless `text` matches every one of `patterns`.
pub fn has(text: &str, patterns: &[&str]) -> Result<()> {
    patterns
        .iter()
        .try_for_each(|pattern| find(text, pattern).map(drop))
}

/// Fails if `text` matches `pattern`.
pub fn lacks(text: &str, pattern: &str) -> Result<()> {
    let found = Regex::new(&format!("(?m){pattern}"))?.is_match(text);
    ensure!(!found, "/{pattern}/ matches in:\n{}", last_lines(text, 150));
    Ok(())
}

/// The end of `text`, for a message.
pub fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.trim_end().lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}
