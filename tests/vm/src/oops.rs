// SPDX-License-Identifier: GPL-2.0

//! Makes the kernel's stack traces readable: demangled names, files and lines.

use crate::host::output;
use anyhow::Result;
use regex_lite::{Captures, Regex};
use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A place in a stack trace.
struct Frame<'a> {
    line: usize,
    symbol: &'a str,
    offset: u64,
}

/// The source lines of each frame, innermost first.
fn locate(object: &Path, frames: &[Frame<'_>], scratch: &Path) -> Result<Vec<Vec<String>>> {
    let linked = scratch.join("linked.elf");
    let mut object = object;
    if object
        .extension()
        .is_some_and(|extension| extension == "ko")
    {
        // Every section of a module starts at 0, so its addresses are ambiguous until it is linked.
        let options = ["--unresolved-symbols=ignore-all", "--noinhibit-exec", "-o"];
        output(
            Command::new("ld.lld")
                .args(options)
                .arg(&linked)
                .arg(object),
        )?;
        object = &linked;
    }
    let places = frames
        .iter()
        .map(|frame| format!("{}+{:#x}", frame.symbol, frame.offset));
    let mut symbolizer = Command::new("llvm-symbolizer");
    let text = output(
        symbolizer
            .arg("--functions=none")
            .arg("--obj")
            .arg(object)
            .args(places),
    )?;
    let known = |block: &str| {
        block
            .lines()
            .filter(|line| !line.starts_with("??"))
            .map(String::from)
            .collect()
    };
    Ok(text.split("\n\n").map(known).collect())
}

/// Rewrites `lines`. `object` gives the file with a module's symbols, or with `vmlinux`'s.
pub(crate) fn symbolise(
    lines: &[String],
    object: impl Fn(&str) -> Option<PathBuf>,
    scratch: &Path,
) -> String {
    let place =
        Regex::new(r"([\w.$]+)\+0x([0-9a-f]+)/0x[0-9a-f]+(?: \[(\w+))?").expect("a valid pattern");
    let mut frames: BTreeMap<&str, Vec<Frame<'_>>> = BTreeMap::new();
    // A frame after "? " is the unwinder's guess.
    for (line, text) in lines
        .iter()
        .enumerate()
        .filter(|(_, text)| !text.contains(" ? "))
    {
        let Some(found) = place.captures(text) else {
            continue;
        };
        let part = |index| found.get(index).map(|part| part.as_str());
        let offset = u64::from_str_radix(&found[2], 16).unwrap_or(0);
        // A return address lies after its call.
        let offset = offset.saturating_sub(u64::from(
            !text.contains("RIP: ") && !text.contains(" pc : "),
        ));
        let frame = Frame {
            line,
            symbol: part(1).unwrap_or_default(),
            offset,
        };
        frames
            .entry(part(3).unwrap_or("vmlinux"))
            .or_default()
            .push(frame);
    }

    let mut sources = BTreeMap::new();
    for (name, frames) in &frames {
        // Without debugging information the names alone are still worth showing.
        if let Some(Ok(found)) = object(name).map(|file| locate(&file, frames, scratch)) {
            sources.extend(frames.iter().map(|frame| frame.line).zip(found));
        }
    }

    let mangled = Regex::new(r"\b_R\w+").expect("a valid pattern");
    let mut text = String::new();
    for (number, line) in lines.iter().enumerate() {
        let demangle = |name: &Captures<'_>| format!("{:#}", rustc_demangle::demangle(&name[0]));
        let _ = writeln!(text, "{}", mangled.replace_all(line, demangle));
        for source in sources.get(&number).into_iter().flatten() {
            let _ = writeln!(text, "{:19}at {source}", "");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_demangled_without_an_object() {
        let line = "[ 1.0]  _RNvNtCs1234_7ib_rhca3cmd4post+0x10/0x40 [ib_rhca]".to_owned();
        let text = super::symbolise(&[line], |_| None, "".as_ref());
        assert_eq!(text, "[ 1.0]  ib_rhca::cmd::post+0x10/0x40 [ib_rhca]\n");
    }
}
