// SPDX-License-Identifier: GPL-2.0

//! The host's side of the plugin in `tests/count`: telling it where the drivers lie, and reading what
//! they executed.

use crate::session::Session;
use anyhow::{ensure, Context, Result};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use vm::Driver;

/// The C driver's and the Rust driver's.
pub const SIDES: [Driver; 2] = [Driver::C, Driver::Rust];

/// The value of QEMU's `-plugin`, for a run in `folder`.
pub fn plugin(folder: &Path) -> String {
    let text = |path: &Path| path.to_string_lossy().replace(',', ",,");
    let library = vm::top().join("build/cargo/debug/deps/libcount.so");
    format!("{},folder={}", text(&library), text(folder))
}

/// One call of a driver, or several together. The plugin says what the members are.
#[derive(Clone, Default, Deserialize)]
pub struct Call {
    blocks: Vec<[u64; 2]>,
    pub atomics: Vec<u64>,
    pub mmio: u64,
    reached: usize,
}

impl Call {
    pub fn instructions(&self) -> u64 {
        self.blocks.iter().map(|block| block[1]).sum()
    }

    /// The instructions that led to the CQ's handler, if this ran it.
    pub fn until_handler(&self) -> Option<Self> {
        Some(Self {
            blocks: self.blocks[..self.reached.checked_sub(1)?].into(),
            ..Self::default()
        })
    }

    pub fn sum<'a>(calls: impl IntoIterator<Item = &'a Self>) -> Self {
        calls.into_iter().fold(Self::default(), |mut sum, call| {
            sum.blocks.extend(&call.blocks);
            sum.atomics.extend(&call.atomics);
            sum.mmio += call.mmio;
            sum
        })
    }

    /// The one of `calls` that has the median number of instructions.
    pub fn median(calls: impl IntoIterator<Item = Self>) -> Self {
        let mut calls = Vec::from_iter(calls);
        calls.sort_by_cached_key(Self::instructions);
        calls.swap_remove(calls.len() / 2)
    }
}

/// The calls of each of the [`SIDES`] in a window.
pub type Window = [Vec<Call>; 2];

pub struct Counter {
    folder: PathBuf,
    /// The kernel's functions, by address.
    symbols: BTreeMap<u64, String>,
    /// Where each driver's modules lie.
    modules: [Vec<RangeInclusive<u64>>; 2],
}

impl Counter {
    /// For a guest whose card 0 has the C driver and whose card 1 has the Rust driver.
    pub fn new(t: &mut Session<'_>) -> Result<Self> {
        let (mut symbols, mut spans) = (BTreeMap::new(), BTreeMap::new());
        let kallsyms = t.sh("grep -i '^[0-9a-f]* t ' /proc/kallsyms | grep -v ' __pfx_'")?;
        for line in kallsyms.lines() {
            let (address, name) = (u64::from_str_radix(&line[..16], 16)?, &line[19..]);
            if let Some((_, module)) = name.split_once('\t') {
                let span = spans.entry(module.trim_matches(['[', ']']));
                let (first, last) = span.or_insert((address, address));
                (*first, *last) = (address.min(*first), address.max(*last));
            }
            symbols.insert(address, name.replace('\t', " "));
        }
        let (mut modules, mut text) = <([Vec<_>; 2], String)>::default();
        for (side, driver) in SIDES.into_iter().enumerate() {
            for name in t.modules(driver, side) {
                let &(first, last) = spans.get(name).context(format!("{name} is not loaded"))?;
                writeln!(text, "{first:x} {last:x}")?;
                modules[side].push(first..=last);
            }
        }
        let folder = t.guest.model.dir.path().to_owned();
        fs::write(folder.join("drivers"), text)?;
        Ok(Self {
            folder,
            symbols,
            modules,
        })
    }

    /// Takes the windows since the last call, which must be `count`.
    pub fn take(&self, count: usize) -> Result<Vec<Window>> {
        let file = self.folder.join("windows");
        let text = fs::read_to_string(&file).context("the plugin has seen no window")?;
        fs::remove_file(file)?;
        let found = text.lines().count();
        ensure!(found == count, "the plugin has {found} of {count} windows");
        let is_c = |call: &Call| {
            self.modules[0]
                .iter()
                .any(|it| it.contains(&call.blocks[0][0]))
        };
        let window = |line| {
            let calls: Vec<Call> = serde_json::from_str(line)?;
            Ok(<(Vec<_>, Vec<_>) as Into<_>>::into(
                calls.into_iter().partition(is_c),
            ))
        };
        text.lines().map(window).collect()
    }

    /// Whether `call` began in `function`.
    pub fn is_of(&self, call: &Call, function: &str) -> bool {
        let name = self.symbols.get(&call.blocks[0][0]);
        name.is_some_and(|name| name.split(' ').next() == Some(function))
    }

    /// A line for each block that `call` ran: its instructions, and where it lies.
    pub fn trace(&self, call: &Call) -> String {
        let line = |&[address, count]: &[u64; 2]| {
            let (start, name) = self.symbols.range(..=address).next_back()?;
            Some(format!("{count:4} +{:<#6x} {name}\n", address - start))
        };
        call.blocks.iter().filter_map(line).collect()
    }
}
