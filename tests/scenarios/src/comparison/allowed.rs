// SPDX-License-Identifier: GPL-2.0

//! The table of allowed differences, which is `tests/scenarios/allowed.toml`.

use anyhow::{Context, Result};
use regex_lite::Regex;
use serde::Deserialize;
use std::cell::Cell;

pub const TABLE: &str = include_str!("../../allowed.toml");

/// How a kind of record may differ.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Allowance {
    /// In some bits of a word.
    Bits,
    /// There are more or fewer, so each is compared with the most alike of its step.
    Count,
    /// Only our driver sends it.
    Extra,
    /// Only the C driver sends it.
    Absent,
    /// In a probe or a removal. The kind is `EARLIER before LATER`, as our driver sends them.
    Order,
}

/// Its texts are regular expressions for the whole name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    allow: Allowance,
    cards: String,
    steps: Option<String>,
    kind: String,
    /// The offset of the word whose `bits` may differ.
    #[serde(default)]
    at: usize,
    #[serde(default)]
    bits: u32,
    /// What those bits must then be in our driver's word.
    ours: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Difference {
    pub what: String,
    // Only the check of the manual reads these two.
    #[cfg_attr(not(test), expect(dead_code))]
    pub gain: String,
    #[cfg_attr(not(test), expect(dead_code))]
    pub precedent: String,
    rules: Vec<Rule>,
}

pub fn parse(table: &str) -> Result<Vec<Difference>> {
    #[derive(Deserialize)]
    struct Table {
        difference: Vec<Difference>,
    }
    Ok(toml::from_str::<Table>(table)
        .context("allowed.toml")?
        .difference)
}

fn whole(pattern: &str) -> Result<Regex> {
    Ok(Regex::new(&format!("^(?:{pattern})$"))?)
}

struct Entry {
    what: String,
    steps: Regex,
    kind: Regex,
    rule: Rule,
    used: Cell<bool>,
}

/// The rules for one card.
pub struct Allowed(Vec<Entry>);

impl Allowed {
    pub fn on(card: &str, table: &str) -> Result<Self> {
        let mut entries = Vec::new();
        for Difference { what, rules, .. } in parse(table)? {
            for rule in rules {
                if whole(&rule.cards)?.is_match(card) {
                    entries.push(Entry {
                        what: what.clone(),
                        steps: whole(rule.steps.as_deref().unwrap_or(".*"))?,
                        kind: whole(&rule.kind)?,
                        rule,
                        used: false.into(),
                    });
                }
            }
        }
        Ok(Self(entries))
    }

    fn matching<'a>(
        &'a self,
        allowance: Allowance,
        step: &'a str,
        kind: &'a str,
    ) -> impl Iterator<Item = &'a Entry> {
        let entries = self
            .0
            .iter()
            .filter(move |entry| entry.rule.allow == allowance);
        entries.filter(move |entry| entry.kind.is_match(kind) && entry.steps.is_match(step))
    }

    pub fn has(&self, allowance: Allowance, step: &str, kind: &str) -> bool {
        self.matching(allowance, step, kind)
            .inspect(|entry| entry.used.set(true))
            .count()
            > 0
    }

    /// Whether two words at `offset` are the same, but for bits that may differ.
    pub fn alike(&self, step: &str, kind: &str, offset: usize, ours: u32, theirs: u32) -> bool {
        let differing = ours ^ theirs;
        if differing == 0 {
            return true;
        }
        let entries = Vec::from_iter(self.matching(Allowance::Bits, step, kind).filter(
            |Entry { rule, .. }| {
                rule.at == offset
                    && rule.bits & differing != 0
                    && rule.ours.is_none_or(|value| ours & rule.bits == value)
            },
        ));
        let alike = entries
            .iter()
            .fold(differing, |left, entry| left & !entry.rule.bits)
            == 0;
        entries
            .iter()
            .filter(|_| alike)
            .for_each(|entry| entry.used.set(true));
        alike
    }

    /// A message for each rule that has allowed nothing, and so could only hide a fault.
    pub fn unused(&self) -> impl Iterator<Item = String> + '_ {
        let unused = self.0.iter().filter(|entry| !entry.used.get());
        unused.map(|entry| {
            format!(
                "{}: it does not differ as the table says (\"{}\")",
                entry.rule.kind, entry.what
            )
        })
    }
}
