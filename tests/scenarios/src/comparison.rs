// SPDX-License-Identifier: GPL-2.0

//! Compares, bit by bit, what the two drivers gave a card for the same work.
//!
//! [`transcript`] reads the model's records, and [`normalise`] takes out what may differ by chance.
//! Any other difference must be in [`allowed`]. [`coverage`] checks that the work sent all that our
//! driver can send.

mod allowed;
mod coverage;
mod normalise;
#[cfg(test)]
mod tests;
mod transcript;

use allowed::{Allowance, Allowed};
use anyhow::{ensure, Result};
use std::collections::{BTreeMap, BTreeSet};
pub use transcript::has_ethernet;
use transcript::{Record, Transcript};

/// The most differences that a failure shows.
const SHOWN: usize = 40;

/// Fails unless the Rust driver's transcript is like the C driver's, and covers all that it can send.
pub fn judge(c: &str, rust: &str) -> Result<()> {
    let (c, rust) = (Transcript::parse(c)?, Transcript::parse(rust)?);
    let allowed = Allowed::on(&rust.card, allowed::TABLE)?;
    let mut faults = differences(&c, &rust, &allowed);
    faults.extend(allowed.unused());
    faults.extend(coverage::gaps(&rust)?);
    report(&rust.card, faults)
}

/// For work that went wrong: fails if one of the pairs that there are is not alike.
pub fn judge_so_far(c: &str, rust: &str) -> Result<()> {
    let (c, rust) = (Transcript::parse(c)?, Transcript::parse(rust)?);
    let allowed = Allowed::on(&rust.card, allowed::TABLE)?;
    let mut comparison = Comparison::new(&c, &allowed);
    let steps = c.steps.iter().zip(&rust.steps);
    for (c, rust) in steps.take_while(|(c, rust)| c.name == rust.name) {
        let (step, c) = (&rust.name, by_kind(&c.records));
        for (kind, rust) in by_kind(rust.records.iter().filter(|record| record.pairs)) {
            if let (Some(c), false) = (c.get(kind), allowed.has(Allowance::Count, step, kind)) {
                comparison.pairs(step, c, &rust);
            }
        }
    }
    report(&rust.card, comparison.faults.into_values().collect())
}

fn report(card: &str, mut faults: Vec<String>) -> Result<()> {
    let count = faults.len();
    faults.truncate(SHOWN);
    ensure!(
        count == 0,
        "{count} differences on {card}; the records are in build/records\n{}",
        faults.join("\n")
    );
    Ok(())
}

/// The records of each kind, in the order of their sending.
type ByKind<'a> = BTreeMap<&'a str, Vec<&'a Record>>;

fn by_kind<'a>(records: impl IntoIterator<Item = &'a Record>) -> ByKind<'a> {
    let mut kinds = ByKind::new();
    for record in records {
        kinds.entry(&record.kind).or_default().push(record);
    }
    kinds
}

struct Comparison<'a> {
    allowed: &'a Allowed,
    /// The different records of each kind that the C driver sent, in any step.
    c: ByKind<'a>,
    /// The first message about each place.
    faults: BTreeMap<(String, usize), String>,
}

fn differences(c: &Transcript, rust: &Transcript, allowed: &Allowed) -> Vec<String> {
    let mut comparison = Comparison::new(c, allowed);
    for (c, rust) in c.steps.iter().zip(&rust.steps) {
        comparison.step(&rust.name, &c.records, &rust.records);
        let ordered = ["probe", "remove", "up", "down"];
        if ordered.iter().any(|step| rust.name.starts_with(step)) {
            comparison.order(&rust.name, &c.records, &rust.records);
        }
    }
    let sent = by_kind(rust.records());
    for kind in by_kind(c.records()).into_keys() {
        if !sent.contains_key(kind) && !allowed.has(Allowance::Absent, "", kind) {
            comparison.fault(kind, 0, "the C driver sends it, and ours never does".into());
        }
    }
    comparison.faults.into_values().collect()
}

impl<'a> Comparison<'a> {
    fn new(c: &'a Transcript, allowed: &'a Allowed) -> Self {
        Self {
            allowed,
            c: by_kind(BTreeSet::from_iter(c.records())),
            faults: BTreeMap::new(),
        }
    }

    fn fault(&mut self, kind: &str, offset: usize, text: String) {
        let place = self.faults.entry((kind.into(), offset));
        place.or_insert_with(|| format!("{kind}: {text}"));
    }

    fn step(&mut self, step: &str, c: &[Record], rust: &[Record]) {
        let (c, rust) = (by_kind(c), by_kind(rust));
        for &kind in BTreeSet::from_iter(c.keys().chain(rust.keys())) {
            let [c, rust] = [&c, &rust].map(|kinds| kinds.get(kind).map_or(&[][..], Vec::as_slice));
            let pairs = c.iter().chain(rust).all(|record| record.pairs);
            if pairs && c.len() == rust.len() {
                self.pairs(step, c, rust);
                continue;
            }
            let is_absent = rust.is_empty() && self.allowed.has(Allowance::Absent, step, kind);
            if pairs && !is_absent && !self.allowed.has(Allowance::Count, step, kind) {
                let text = format!(
                    "{step} has {} of ours, and {} of the C driver's",
                    rust.len(),
                    c.len()
                );
                self.fault(kind, usize::MAX, text);
            }
            for record in BTreeSet::from_iter(rust) {
                // With too many or too few, each must still be like one of the step's.
                let unlike = |c: &&&Record| {
                    c.bytes
                        .iter()
                        .zip(&record.bytes)
                        .filter(|(c, ours)| c != ours)
                        .count()
                };
                match c.iter().filter(|_| pairs).min_by_key(unlike) {
                    Some(c) => self.pair(&format!("the most alike of {step}"), step, c, record),
                    None => self.unpaired(step, record),
                }
            }
        }
    }

    fn pairs(&mut self, step: &str, c: &[&Record], rust: &[&Record]) {
        for (number, (c, rust)) in (1..).zip(c.iter().zip(rust)) {
            self.pair(&format!("number {number} of {step}"), step, c, rust);
        }
    }

    fn pair(&mut self, which: &str, step: &str, c: &Record, rust: &Record) {
        for offset in (0..c.bytes.len().max(rust.bytes.len())).step_by(4) {
            let (theirs, ours) = (c.word(offset), rust.word(offset));
            if !self.allowed.alike(step, &rust.kind, offset, ours, theirs) {
                let text = format!("at {offset:#04x} ours is {ours:#010x}, and the C driver's {theirs:#010x} ({which})");
                self.fault(&rust.kind, offset, text);
            }
        }
    }

    /// Each word must have a value that the C driver sends in its place.
    fn unpaired(&mut self, step: &str, record: &Record) {
        let Some(known) = self.c.get(&*record.kind).cloned() else {
            if !self.allowed.has(Allowance::Extra, step, &record.kind) {
                let text = format!(
                    "ours sends {} in {step}, and the C driver never sends it",
                    hex::encode(&record.bytes)
                );
                self.fault(&record.kind, 0, text);
            }
            return;
        };
        for offset in (0..known[0].bytes.len().max(record.bytes.len())).step_by(4) {
            let ours = record.word(offset);
            let theirs = BTreeSet::from_iter(known.iter().map(|known| known.word(offset)));
            let alike =
                |&theirs: &u32| self.allowed.alike(step, &record.kind, offset, ours, theirs);
            if !theirs.contains(&ours) && !theirs.iter().any(alike) {
                let theirs =
                    Vec::from_iter(theirs.iter().take(8).map(|word| format!("{word:#010x}")));
                let text = format!(
                    "at {offset:#04x} ours is {ours:#010x}, and the C driver's {} (in {step})",
                    theirs.join(" or ")
                );
                self.fault(&record.kind, offset, text);
            }
        }
    }

    /// In a probe or an opening the commands must first come in the same order, and in a removal or
    /// a closing last.
    fn order(&mut self, step: &str, c: &[Record], rust: &[Record]) {
        let backwards = step.starts_with("remove") || step == "down";
        let [c, rust] = [c, rust].map(|records| {
            let mut kinds = Vec::from_iter(
                records
                    .iter()
                    .filter(|record| record.is_command)
                    .map(|record| &*record.kind),
            );
            let mut seen = BTreeSet::new();
            if backwards {
                kinds.reverse();
            }
            kinds.retain(|&kind| seen.insert(kind));
            if backwards {
                kinds.reverse();
            }
            kinds
        });
        let place = |kind| c.iter().position(|&other| other == kind);
        for (index, &earlier) in rust.iter().enumerate() {
            let overtaken = rust[index..].iter().copied().filter(|&later| {
                place(later).is_some_and(|later| Some(later) < place(earlier))
                    && !self.allowed.has(
                        Allowance::Order,
                        step,
                        &format!("{earlier} before {later}"),
                    )
            });
            let overtaken = Vec::from_iter(overtaken).join(", ");
            if !overtaken.is_empty() {
                let text =
                    format!("in {step} ours comes before {overtaken}, and the C driver's after");
                self.fault(earlier, usize::MAX - 1 - usize::from(backwards), text);
            }
        }
    }
}
