// SPDX-License-Identifier: GPL-2.0

//! The results of `make bench`: a table, JSON and a chart.

use anyhow::Result;
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Mutex;

/// The model's counts for one piece of work, by name.
pub type Counts = BTreeMap<&'static str, f64>;

/// One comparison.
#[derive(Serialize)]
pub struct Row {
    pub card: &'static str,
    pub work: String,
    pub unit: &'static str,
    /// The median of what is compared with, which is mostly the C driver.
    pub base: f64,
    pub value: f64,
    /// The median of the pairs' ratios.
    pub ratio: f64,
    /// Their lower and upper quartile.
    pub spread: [f64; 2],
    /// The median ratio of the C driver to itself, in the same turns.
    pub control: Option<f64>,
    pub bound: f64,
    pub holds: bool,
    /// For the C driver and for the Rust driver.
    pub counts: [Counts; 2],
}

static ROWS: Mutex<Vec<Row>> = Mutex::new(Vec::new());

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [0.25, 0.5, 0.75].map(|share| {
        let at = share * (values.len() - 1) as f64;
        let (below, above) = (values[at.floor() as usize], values[at.ceil() as usize]);
        below + (above - below) * at.fract()
    })
}

impl Row {
    /// Compares the second of each of `pairs` with the first.
    pub fn new(
        card: &'static str,
        work: impl Into<String>,
        unit: &'static str,
        pairs: &[[f64; 2]],
        bound: f64,
    ) -> Self {
        let [low, ratio, high] = quartiles(pairs.iter().map(|pair| pair[1] / pair[0]));
        let [base, value] = [0, 1].map(|side| quartiles(pairs.iter().map(|pair| pair[side]))[1]);
        Self {
            card,
            work: work.into(),
            unit,
            base,
            value,
            ratio,
            spread: [low, high],
            control: None,
            bound,
            holds: ratio <= bound,
            counts: Default::default(),
        }
    }

    /// Compares the second of each of `turns` with the first, where parity is the aim. The third is the
    /// first's work done again, and shows how finely a ratio can be measured.
    pub fn with_control(
        card: &'static str,
        work: impl Into<String>,
        unit: &'static str,
        turns: &[[f64; 3]],
    ) -> Self {
        let pairs = Vec::from_iter(turns.iter().map(|turn| [turn[0], turn[1]]));
        let row = Self::new(card, work, unit, &pairs, 1.0);
        let [_, control, _] = quartiles(turns.iter().map(|turn| turn[2] / turn[0]));
        Self {
            control: Some(control),
            holds: row.ratio - 1.0 <= (control - 1.0).abs(),
            ..row
        }
    }

    pub fn with_counts(self, counts: [Counts; 2]) -> Self {
        Self { counts, ..self }
    }

    /// Adds it to the report. Gives whether its bound holds.
    pub fn record(self) -> bool {
        let holds = self.holds;
        println!("     {}: {:.3}", self.work, self.ratio);
        ROWS.lock().expect("no holder panics").push(self);
        holds
    }
}

fn table(rows: &[Row]) -> Result<String> {
    let mut text = format!(
        "{:12} {:40} {:>10} {:>10} {:8} ratio  spread     bound\n",
        "card", "work", "base", "value", "unit"
    );
    for row in rows {
        let (Row { card, work, .. }, [low, high]) = (row, row.spread);
        let control = row
            .control
            .map(|control| format!(" (C over C {control:.2})"));
        let verdict = control.unwrap_or_default() + if row.holds { "" } else { " MISSED" };
        writeln!(
            text,
            "{card:12} {work:40} {:10.2} {:10.2} {:8} {:5.2}  {low:4.2}-{high:4.2}  {:4.2}{verdict}",
            row.base, row.value, row.unit, row.ratio, row.bound
        )?;
        let [c, rust] = &row.counts;
        if !c.is_empty() {
            let counts = c
                .iter()
                .map(|(name, count)| format!("{name} {count}/{}", rust[name]));
            writeln!(
                text,
                "{:14} C/Rust: {}",
                "",
                Vec::from_iter(counts).join(", ")
            )?;
        }
    }
    Ok(text)
}

/// A bar for each ratio of the drivers, a whisker for its spread, and a red mark for its bound.
fn chart(rows: &[Row]) -> Result<String> {
    let rows = Vec::from_iter(rows.iter().filter(|row| !row.counts[0].is_empty()));
    let (x, height) = (
        |ratio: f64| 330.0 + 280.0 * ratio.min(1.3),
        18 * rows.len() + 30,
    );
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='740' height='{height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='{0}' y='14' text-anchor='middle'>C driver = 1</text><path d='M{0} 20V{height}' stroke='silver'/>\n",
        x(1.0)
    );
    for (row, y) in rows.iter().zip((33..).step_by(18)) {
        let [zero, ratio, low, high, bound] =
            [0.0, row.ratio, row.spread[0], row.spread[1], row.bound].map(|at| x(at).round());
        writeln!(
            svg,
            "<g transform='translate(0 {y})'><text x='322' y='4' text-anchor='end'>{}, {}</text>\
             <path d='M{zero} 0H{ratio}' stroke='steelblue' stroke-width='12'/><path d='M{low} 0H{high}' stroke='black'/>\
             <path d='M{bound} -8v16' stroke='red' stroke-width='2'/><text x='705' y='4'>{:.2}</text></g>",
            row.work, row.card, row.ratio
        )?;
    }
    Ok(svg + "</svg>\n")
}

/// Prints what has been recorded, and saves it in the build folder.
pub fn publish() -> Result<()> {
    let mut rows = ROWS.lock().expect("no holder panics");
    rows.sort_by(|a, b| (a.card, &a.work).cmp(&(b.card, &b.work)));
    let json = vm::top().join("build/bench.json");
    std::fs::write(&json, serde_json::to_string_pretty(&*rows)?)?;
    std::fs::write(json.with_extension("svg"), chart(&rows)?)?;
    println!("{}saved as {}", table(&rows)?, json.display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_median_may_miss_parity_by_as_much_as_its_control() {
        let row = |control: f64| {
            let turns =
                [0.9, 0.95, 1.125, 1.25, 3.0].map(|ratio| [2.0, 2.0 * ratio, 2.0 * control]);
            Row::with_control("sinai", "work", "s", &turns)
        };
        assert_eq!((row(1.0).ratio, row(1.0).spread), (1.125, [0.95, 1.25]));
        assert_eq!(
            [0.75, 0.9375, 1.0625, 1.25].map(|control| row(control).holds),
            [true, false, false, true]
        );
    }
}
